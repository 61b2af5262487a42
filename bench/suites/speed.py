"""Decode and prefill speed against the peers, on a full-size model and all cores."""

import json
import sys
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from bench import models, peers
from bench.processes import FIRESIDE_PROGRAM, run_command
from bench.prompts import Prompts
from bench.results import FIRESIDE, LLAMA, OLLAMA, TUNED, Comparison, Result, Row
from bench.runner import Contender, Run, Workload
from bench.servers import Fireside, Server
from bench.suites.serving import BEST_PEER, clients, compare_servers, memory, one_stream, prefill
from fireside.runtime.kernels.build import supported_instruction_sets

# By key, title and number of clients.
SPEEDS: dict[tuple[str, str, int], Workload] = {
    ("stream", "One stream", 1): partial(one_stream, tokens=48),
    ("prefill", "Prefill", 1): prefill,
    ("three", "3 clients", 3): partial(clients, count=3),
    ("eight", "8 clients", 8): partial(clients, count=8),
}
# Ollama picks its own kernels, so it cannot be restricted to AVX2.
ALL_PEERS, LLAMA_SERVERS = (LLAMA, TUNED, OLLAMA), (LLAMA, TUNED)


async def load_time(server: Server, prompts: Prompts) -> float:
    await server.restart()
    return server.startup_s


def _rows(prefix: str, baselines: tuple[str, ...], rounds: int) -> dict[Row, Workload]:
    return {
        Row(prefix + key, title, "tok/s", rounds, (Comparison(baselines),), count): workload
        for (key, title, count), workload in SPEEDS.items()
    }


HEADLINE = _rows("", ALL_PEERS, 3)
HEADLINE[Row("load", "Start to first token", "s", 3, BEST_PEER)] = load_time
HEADLINE[Row("memory", "Peak memory", "MB", 1, BEST_PEER, 3)] = partial(
    memory, count=3, prompt_tokens=256
)
AVX2 = _rows("avx2-", LLAMA_SERVERS, 2)
ROW_GROUPS = [
    (models.HEADLINE, HEADLINE),
    (models.HEADLINE, AVX2),
    (models.Q8, _rows("q8-", ALL_PEERS, 2)),
    (models.EXPERTS, _rows("experts-", ALL_PEERS, 2)),
]
RESIDENT = Row("resident", "Memory beyond the model's file, after a short chat", "MB", 1)
ROWS = [*(row for _, workloads in ROW_GROUPS for row in workloads), RESIDENT]


async def measure(run: Run, rows: list[Row]) -> AsyncIterator[Result]:
    for model, workloads in ROW_GROUPS:
        if not (selected := {row: workloads[row] for row in rows if row in workloads}):
            continue
        config, peer_names = run.all_cores_config(model), ALL_PEERS
        if workloads is AVX2:
            if "avx2" not in supported_instruction_sets():
                print("the AVX2 rows need Linux on such a processor", file=sys.stderr)
                continue
            env = {"LD_PRELOAD": str(peers.avx2_ggml()), "FIRESIDE_KERNELS": "avx2"}
            config = replace(config, name=f"{config.name}, all built for AVX2", env=env)
            peer_names = LLAMA_SERVERS
        async for result in compare_servers(replace(run, config=config), selected, peer_names):
            yield result
    if RESIDENT in rows and sys.platform != "linux":
        print("memory is measured on Linux only", file=sys.stderr)
    elif RESIDENT in rows:
        yield await _resident(run)


async def _resident(run: Run) -> Result:
    """Measure fireside with the context that it chooses, which users get without flags."""

    async def excess_mb(server: Server, prompts: Prompts) -> float:
        await server.chat(prompts.task(), 16)
        await server.wait_idle()
        return (server.process.resident_bytes() - server.config.model.stat().st_size) / 1e6

    async with Fireside(replace(run.all_cores_config(models.HEADLINE), ctx=0)) as server:
        result = await run.run_rounds(RESIDENT, {FIRESIDE: Contender(server, excess_mb)})
        statuses = await run_command([FIRESIDE_PROGRAM, "ps", "--json"], server.process.env)
    result.ctx = json.loads(statuses)[0]["ctx"]
    return result
