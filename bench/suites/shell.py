"""Whole commands, as a shell script runs them, against a warm server."""

import json
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from functools import partial

from bench.processes import FIRESIDE_PROGRAM, call
from bench.race import Entrant, Run
from bench.results import FIRESIDE, LLM, OLLAMA, Comparison, Result, Row
from bench.servers import Fireside, Ollama, Server
from bench.texts import Texts

PYTHON = "python -c pass"
LINES = 100
CHOICES = ["positive", "negative", "neutral"]
INSTRUCTIONS = (
    "You sort customer reviews for a shop. Answer positive if the customer is pleased, negative "
    "if the customer is unhappy, and neutral otherwise. Judge the product and its delivery alike, "
    "and answer with one word."
)
LOOP = 'while read -r line; do "$0" run bench --format "$1" "$line" </dev/null || exit; done'

START = Row(
    "start",
    "One token from a pipe",
    "ms",
    11,
    (Comparison((PYTHON,), as_difference=True), Comparison((LLM,))),
)
BATCH = Row("batch", f"Classifying {LINES} lines", "s", 2, (Comparison((OLLAMA,)),))
ROWS = [START, BATCH]


async def measure(run: Run, rows: list[Row]) -> AsyncIterator[Result]:
    if START in rows:
        yield await _start(run)
    if BATCH in rows:
        yield await _batch(run)


async def _start(run: Run) -> Result:
    commands: dict[str, list[object]] = {
        FIRESIDE: [FIRESIDE_PROGRAM, "chat", run.load.model, "-n", 1],
        PYTHON: [sys.executable, "-c", "pass"],
    }
    if program := run.program(LLM):
        commands[LLM] = [program, "-m", "bench", "-o", "max_tokens", 1]
    entrants: dict[str, Entrant | None] = dict.fromkeys([FIRESIDE, PYTHON, LLM])
    # The prompt is too short for the disk cache, so this only spares the wait between turns.
    async with Fireside(run.load, "--no-disk-cache") as server:
        model = {"model_id": "bench", "model_name": server.name, "api_base": f"{server.url}/v1"}
        (server.home / "extra-openai-models.yaml").write_text(json.dumps([model]))
        for name, command in commands.items():
            # A first run compiles modules and makes databases.
            await _say_hi(command, server)
            entrants[name] = Entrant(server, partial(_say_hi, command))
        return await run.race(START, entrants)


async def _say_hi(command: Sequence[object], server: Server, texts: Texts | None = None) -> float:
    began = time.perf_counter()
    await call(command, server.process.variables | {"LLM_USER_PATH": str(server.home)}, "hi\n")
    return 1000 * (time.perf_counter() - began)


async def _batch(run: Run) -> Result:
    entrants: dict[str, Entrant | None] = dict.fromkeys([FIRESIDE, OLLAMA])
    async with AsyncExitStack() as stack:
        server: Server = await stack.enter_async_context(Fireside(run.load))
        command: list[object] = [FIRESIDE_PROGRAM, "batch", run.load.model, "-s", INSTRUCTIONS]
        command += ["--choices", ",".join(CHOICES)]
        entrants[FIRESIDE] = Entrant(server, partial(_classify, command))
        if program := run.program(OLLAMA):
            server = await stack.enter_async_context(Ollama(run.load, program, INSTRUCTIONS))
            command = ["sh", "-c", LOOP, program, json.dumps({"enum": CHOICES})]
            entrants[OLLAMA] = Entrant(server, partial(_classify, command))
        return await run.race(BATCH, entrants)


async def _classify(command: Sequence[object], server: Server, texts: Texts) -> float:
    lines = "".join(f"{texts.review()}\n" for _ in range(LINES))
    began = time.perf_counter()
    output = await call(command, server.process.variables, lines)
    seconds = time.perf_counter() - began
    if (labels := sum(output.count(f'"{choice}"') for choice in CHOICES)) != LINES:
        raise server.process.failure(f"gave {labels} labels for {LINES} lines")
    return seconds
