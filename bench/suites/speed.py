"""Plain speed against the peers, on what people run: a real size and quant, on all cores."""

import sys
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from bench import models, peers
from bench.race import Run, Workload
from bench.results import LLAMA, OLLAMA, TUNED, Comparison, Result, Row
from bench.servers import Server
from bench.suites.serving import BEST_PEER, clients, memory, one_stream, prefill, race_servers
from bench.texts import Texts
from fireside.runtime.kernels.build import supported_instruction_sets

SPEEDS: dict[tuple[str, str], Workload] = {
    ("stream", "One stream"): partial(one_stream, tokens=48),
    ("three", "3 clients"): partial(clients, count=3),
    ("eight", "8 clients"): partial(clients, count=8),
    ("prefill", "Prefill"): prefill,
}
# Ollama picks its own kernels, so it cannot be held to AVX2.
ALL_PEERS, SAME_ENGINE = (LLAMA, TUNED, OLLAMA), (LLAMA, TUNED)


async def load_time(server: Server, texts: Texts) -> float:
    await server.restart()
    return server.seconds_to_load


def _rows(prefix: str, baselines: tuple[str, ...], rounds: int) -> dict[Row, Workload]:
    return {
        Row(prefix + key, title, "tok/s", rounds, (Comparison(baselines),)): workload
        for (key, title), workload in SPEEDS.items()
    }


HEADLINE = _rows("", ALL_PEERS, 3) | {
    Row("load", "Start to first token", "s", 3, BEST_PEER): load_time,
    Row("memory", "Peak memory", "MB", 1, BEST_PEER): partial(memory, count=3, prompt=256),
}
AVX2 = _rows("avx2-", SAME_ENGINE, 2)
RACES = [
    (models.HEADLINE, HEADLINE),
    (models.HEADLINE, AVX2),
    (models.Q8, _rows("q8-", ALL_PEERS, 2)),
    (models.EXPERTS, _rows("experts-", ALL_PEERS, 2)),
]
ROWS = [row for _, workloads in RACES for row in workloads]


async def measure(run: Run, rows: list[Row]) -> AsyncIterator[Result]:
    for model, workloads in RACES:
        if not (chosen := {row: workloads[row] for row in rows if row in workloads}):
            continue
        load, field = run.full_size(model), ALL_PEERS
        if workloads is AVX2:
            if "avx2" not in supported_instruction_sets():
                print("the AVX2 rows need Linux on such a processor", file=sys.stderr)
                continue
            variables = {"LD_PRELOAD": str(peers.avx2_ggml()), "FIRESIDE_KERNELS": "avx2"}
            load = replace(load, name=f"{load.name}, all built for AVX2", variables=variables)
            field = SAME_ENGINE
        async for result in race_servers(replace(run, load=load), chosen, field):
            yield result
