"""Decode and prefill speed against the peers, on a full-size model and all cores."""

import sys
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from bench import models, peers
from bench.prompts import Prompts
from bench.results import LLAMA, OLLAMA, TUNED, Comparison, Result, Row
from bench.runner import Run, Workload
from bench.servers import Server
from bench.suites.serving import BEST_PEER, clients, compare_servers, memory, one_stream, prefill
from fireside.runtime.kernels.build import supported_instruction_sets

SPEEDS: dict[tuple[str, str], Workload] = {
    ("stream", "One stream"): partial(one_stream, tokens=48),
    ("three", "3 clients"): partial(clients, count=3),
    ("eight", "8 clients"): partial(clients, count=8),
    ("prefill", "Prefill"): prefill,
}
# Ollama picks its own kernels, so it cannot be restricted to AVX2.
ALL_PEERS, LLAMA_SERVERS = (LLAMA, TUNED, OLLAMA), (LLAMA, TUNED)


async def load_time(server: Server, prompts: Prompts) -> float:
    await server.restart()
    return server.startup_s


def _rows(prefix: str, baselines: tuple[str, ...], rounds: int) -> dict[Row, Workload]:
    return {
        Row(prefix + key, title, "tok/s", rounds, (Comparison(baselines),)): workload
        for (key, title), workload in SPEEDS.items()
    }


HEADLINE = _rows("", ALL_PEERS, 3)
HEADLINE[Row("load", "Start to first token", "s", 3, BEST_PEER)] = load_time
HEADLINE[Row("memory", "Peak memory", "MB", 1, BEST_PEER)] = partial(
    memory, count=3, prompt_tokens=256
)
AVX2 = _rows("avx2-", LLAMA_SERVERS, 2)
ROW_GROUPS = [
    (models.HEADLINE, HEADLINE),
    (models.HEADLINE, AVX2),
    (models.Q8, _rows("q8-", ALL_PEERS, 2)),
    (models.EXPERTS, _rows("experts-", ALL_PEERS, 2)),
]
ROWS = [row for _, workloads in ROW_GROUPS for row in workloads]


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
