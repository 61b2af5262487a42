"""Plain speed against the peers, on what people run: a real size and quant, on all cores."""

import sys
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from itertools import zip_longest

from bench import models, peers
from bench.race import Run, Workload
from bench.results import LLAMA, OLLAMA, TUNED, Goal, Result, Row
from bench.servers import Server
from bench.suites.serving import clients, memory, one_stream, prefill, race_servers
from bench.texts import Texts
from fireside.runtime.kernels.build import supported_instruction_sets

SPEEDS: dict[tuple[str, str], Workload] = {
    ("stream", "one stream"): partial(one_stream, tokens=48),
    ("three", "three clients"): partial(clients, count=3),
    ("eight", "eight clients"): partial(clients, count=8),
    ("prefill", "prefill"): prefill,
}
# Ollama picks its own kernels, so it cannot be held to AVX2.
ALL_PEERS, SAME_ENGINE = (LLAMA, TUNED, OLLAMA), (LLAMA, TUNED)


async def load_time(server: Server, texts: Texts) -> float:
    await server.restart()
    return server.seconds_to_load


def _rows(
    prefix: str, title: str, against: tuple[str, ...], rounds: int, *targets: float
) -> dict[Row, Workload]:
    rows = {}
    for ((key, what), workload), target in zip_longest(SPEEDS.items(), targets):
        goal = Goal("the best", against, target)
        rows[Row(prefix + key, f"{title}, {what}", "tok/s", rounds, (goal,))] = workload
    return rows


HEADLINE = _rows("", "Q4_K_M", ALL_PEERS, 3, 1.4, 2, 2.3, 2)
CHARTED = list(HEADLINE)
# Within 1.2 times its time.
LOAD = Row("load", "Q4_K_M, start to first token", "s", 3, (Goal(LLAMA, (LLAMA,), 0.833),))
MEMORY = Row("memory", "Q4_K_M, peak memory", "MB", 1, (Goal(LLAMA, (LLAMA,), margin=150),))
HEADLINE |= {LOAD: load_time, MEMORY: partial(memory, count=3, prompt=256)}
AVX2 = _rows("avx2-", "AVX2", SAME_ENGINE, 2, 1.1, 1.5, 1.5, 1.2)
RACES = [
    (models.HEADLINE, HEADLINE),
    (models.HEADLINE, AVX2),
    (models.Q8, _rows("q8-", "Q8_0", ALL_PEERS, 2)),
    (models.EXPERTS, _rows("experts-", "Experts", ALL_PEERS, 2)),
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
