"""Whole commands, as a shell script runs them, against a warm server."""

import json
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from functools import partial

from bench.processes import FIRESIDE_PROGRAM, run_command
from bench.prompts import Prompts
from bench.results import FIRESIDE, LLM, OLLAMA, Comparison, Result, Row
from bench.runner import Contender, Run
from bench.servers import Fireside, Ollama, Server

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
        FIRESIDE: [FIRESIDE_PROGRAM, "chat", run.config.model, "-n", 1],
        PYTHON: [sys.executable, "-c", "pass"],
    }
    if program := run.peer_program(LLM):
        commands[LLM] = [program, "-m", "bench", "-o", "max_tokens", 1]
    contenders: dict[str, Contender | None] = dict.fromkeys([FIRESIDE, PYTHON, LLM])
    # The prompt is too short for the disk cache, so this only spares the wait between turns.
    async with Fireside(run.config, "--no-disk-cache") as server:
        model = {"model_id": "bench", "model_name": server.name, "api_base": f"{server.url}/v1"}
        (server.home / "extra-openai-models.yaml").write_text(json.dumps([model]))
        for name, command in commands.items():
            # A first run compiles modules and makes databases.
            await _say_hi(command, server)
            contenders[name] = Contender(server, partial(_say_hi, command))
        return await run.run_rounds(START, contenders)


async def _say_hi(
    command: Sequence[object], server: Server, prompts: Prompts | None = None
) -> float:
    began = time.perf_counter()
    await run_command(command, server.process.env | {"LLM_USER_PATH": str(server.home)}, "hi\n")
    return 1000 * (time.perf_counter() - began)


async def _batch(run: Run) -> Result:
    contenders: dict[str, Contender | None] = dict.fromkeys([FIRESIDE, OLLAMA])
    async with AsyncExitStack() as stack:
        server: Server = await stack.enter_async_context(Fireside(run.config))
        command: list[object] = [FIRESIDE_PROGRAM, "batch", run.config.model, "-s", INSTRUCTIONS]
        command += ["--choices", ",".join(CHOICES)]
        contenders[FIRESIDE] = Contender(server, partial(_classify, command))
        if program := run.peer_program(OLLAMA):
            server = await stack.enter_async_context(Ollama(run.config, program, INSTRUCTIONS))
            command = ["sh", "-c", LOOP, program, json.dumps({"enum": CHOICES})]
            contenders[OLLAMA] = Contender(server, partial(_classify, command))
        return await run.run_rounds(BATCH, contenders)


async def _classify(command: Sequence[object], server: Server, prompts: Prompts) -> float:
    lines = "".join(f"{prompts.review()}\n" for _ in range(LINES))
    began = time.perf_counter()
    output = await run_command(command, server.process.env, lines)
    seconds = time.perf_counter() - began
    if (labels := sum(output.count(f'"{choice}"') for choice in CHOICES)) != LINES:
        raise server.process.error(f"gave {labels} labels for {LINES} lines")
    return seconds
