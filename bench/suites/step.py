"""The time that a step of 32 streams spends outside the engine, which a GPU would wait out."""

import time
from collections.abc import AsyncIterator
from dataclasses import replace
from statistics import mean
from typing import Any
from unittest.mock import patch

import llama_cpp
import msgspec

from bench.models import tiny_model
from bench.race import Run
from bench.results import FIRESIDE, Goal, Result, Row
from bench.servers import SAMPLING
from fireside.runtime.engine.intake import sequence_for
from fireside.runtime.engine.job import Job
from fireside.runtime.engine.loading import LoadedModel
from fireside.runtime.engine.wire import Load
from fireside.runtime.settings import LoadOptions, Sampling

STREAMS, VOCABULARY, STEPS = 32, 150_000, 50
ROWS = [
    Row(
        "python",
        f"A step of {STREAMS} streams, less the native decode call",
        "ms",
        9,
        (Goal("the whole figure", margin=1.5),),
    )
]


async def measure(run: Run, rows: list[Row]) -> AsyncIterator[Result]:
    (row,) = rows
    load = replace(run.load, name="the tiny model", model=tiny_model(run.load.scratch, VOCABULARY))
    # On a GPU the decode call returns before its work is done.
    options = LoadOptions(
        ctx=load.ctx, device="cpu", threads=load.threads, parallel=STREAMS, disk_cache=0
    )
    model = LoadedModel(Load("tiny", str(load.model), options, True), notify=lambda event: None)
    values = [_overhead(model, number * STREAMS) for number in range(run.rounds or row.rounds)]
    yield run.result(row, {FIRESIDE: values}, load)


def _overhead(model: LoadedModel, first: int) -> float:
    """Mean milliseconds over steps in which every stream writes."""
    scheduler = model.scheduler
    assert scheduler
    sampling = msgspec.convert(SAMPLING, Sampling)
    jobs = [Job(first + n, tokens=[1000 + first + n], sampling=sampling) for n in range(STREAMS)]
    for job in jobs:
        scheduler.add(sequence_for(model, job)[0])

    native, inside = llama_cpp.llama_decode, []

    def timed_decode(*arguments: Any) -> int:
        began = time.perf_counter()
        status: int = native(*arguments)
        inside.append(time.perf_counter() - began)
        return status

    def step() -> float:
        began = time.perf_counter()
        scheduler.admit()
        scheduler.step()
        msgspec.msgpack.encode(scheduler.reports())
        return time.perf_counter() - began

    while scheduler.waiting or not all(request.writing for request in scheduler.running):
        step()
    with patch.object(llama_cpp, "llama_decode", timed_decode):
        whole = [step() for _ in range(STEPS)]
    assert len(scheduler.running) == STREAMS and len(inside) == STEPS
    for job in jobs:
        scheduler.cancel(job.id)
    return round(1000 * (mean(whole) - mean(inside)), 3)
