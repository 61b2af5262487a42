"""Speed on a GPU, on the shape of Qwen3.5-9B. Only `scripts/bench gpu` runs them."""

from collections.abc import AsyncIterator
from functools import partial

from bench import models
from bench.results import Result, Row
from bench.runner import Run, Workload
from bench.suites.hybrids import HEAD_TUNING, compare_on_shape
from bench.suites.serving import BEST_LLAMA, clients, one_stream, prefill, shared_prompt

PLAIN: dict[Row, Workload] = {
    Row("gpu-stream", "One stream", "tok/s", 5, BEST_LLAMA): one_stream,
    Row("gpu-prefill", "Prefill", "tok/s", 5, BEST_LLAMA): partial(prefill, tokens=2000),
    Row("gpu-clients", "32 clients", "tok/s", 5, BEST_LLAMA, 32): partial(clients, count=32),
    Row("gpu-shared", "8 clients, one new system prompt", "tok/s", 5, BEST_LLAMA, 8): shared_prompt,
}
WITH_HEAD: dict[Row, Workload] = {
    Row("gpu-head", "One stream, with a draft head", "tok/s", 5, BEST_LLAMA): one_stream,
}
ROWS = [*PLAIN, *WITH_HEAD]


async def measure(run: Run, rows: list[Row]) -> AsyncIterator[Result]:
    for model, workloads, tuning in [
        (models.LARGE, PLAIN, ["--parallel", "32"]),
        (models.LARGE_WITH_HEAD, WITH_HEAD, ["--parallel", "4", *HEAD_TUNING]),
    ]:
        async for result in compare_on_shape(run, model, workloads, rows, tuning):
            yield result
