"""The time that a step of 32 streams spends outside the engine, which a GPU would wait out."""

import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import llama_cpp
import msgspec

from bench.models import tiny_model
from bench.race import Run
from bench.results import FIRESIDE, Result, Row
from bench.servers import SAMPLING
from fireside.runtime.core.settings import LoadOptions, Sampling
from fireside.runtime.engine.loading import LoadedModel
from fireside.runtime.engine.preprocess import build_sequence
from fireside.runtime.ipc.jobs import Job
from fireside.runtime.ipc.messages import Load
from fireside.runtime.llama import gpu_top_k

STREAMS, VOCABULARY, STEPS = 32, 150_000, 50
ROWS = [
    Row("python", f"A step of {STREAMS} streams, less the native decode call", "ms", 9),
    Row("python-gpu", "The same with top-k in the native call, as on a discrete GPU", "ms", 9),
]


async def measure(run: Run, rows: list[Row]) -> AsyncIterator[Result]:
    load = replace(run.load, name="the tiny model", model=tiny_model(run.load.scratch, VOCABULARY))
    # On a GPU the decode call returns before its work is done, so the CPU stands in for one.
    options = LoadOptions(
        ctx=load.ctx, device="cpu", threads=load.threads, parallel=STREAMS, disk_cache=0
    )
    for row in rows:
        gpus = {"CPU"} if row.key == "python-gpu" else set()
        with patch.object(gpu_top_k, "discrete_gpus", return_value=gpus):
            model = LoadedModel(Load("tiny", str(load.model), options), lambda event: None)
        values = [_overhead(model, number * STREAMS) for number in range(run.rounds or row.rounds)]
        yield run.result(row, {FIRESIDE: values}, load)


def _overhead(model: LoadedModel, first: int) -> float:
    """Mean milliseconds over steps in which every stream decodes."""
    scheduler = model.scheduler
    assert scheduler
    sampling = msgspec.convert(SAMPLING, Sampling)
    jobs = [Job(first + n, tokens=[1000 + first + n], sampling=sampling) for n in range(STREAMS)]
    for job in jobs:
        scheduler.add(build_sequence(model, job)[0])

    def step() -> None:
        scheduler.admit()
        scheduler.step()
        msgspec.msgpack.encode(scheduler.take_reports())

    while scheduler.waiting or not all(sequence.decoding for sequence in scheduler.running):
        step()
    # The decode call calls back into Python, which counts, and that runs the top-k, which does not.
    with (
        _timing(llama_cpp, "llama_decode") as decode,
        _timing(gpu_top_k.GpuTopK, "_copy") as callback,
        _timing(gpu_top_k, "compute") as top_k,
    ):
        began = time.perf_counter()
        for _ in range(STEPS):
            step()
        whole = time.perf_counter() - began
    assert len(scheduler.running) == STREAMS and len(decode) == STEPS
    for job in jobs:
        scheduler.cancel(job.id)
    return round(1000 * (whole - sum(decode) + sum(callback) - sum(top_k)) / STEPS, 3)


@contextmanager
def _timing(owner: object, name: str) -> Iterator[list[float]]:
    """The seconds of each call of a function."""
    function, seconds = getattr(owner, name), []

    def timed(*arguments: Any) -> Any:
        began = time.perf_counter()
        result = function(*arguments)
        seconds.append(time.perf_counter() - began)
        return result

    with patch.object(owner, name, timed):
        yield seconds
