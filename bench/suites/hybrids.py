"""Speed on a hybrid model with a draft head, and on a sliding-window model."""

from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from bench import bigrams, models
from bench.prompts import Prompts
from bench.results import LLAMA, TUNED, Result, Row
from bench.runner import Run, Workload
from bench.servers import Server
from bench.suites.serving import BEST_LLAMA, clients, compare_servers, memory, one_stream, prefill

# Added to the usual tuning, which drafts from n-grams.
HEAD_TUNING = ["--spec-type", "draft-mtp"]


async def rewrite(server: Server, prompts: Prompts) -> float:
    """Simulate a rewrite by prompting with an edited copy of what the bigram model will say."""
    passage = bigrams.passage(prompts.vocabulary.n_vocab(), prompts.random, 161)
    shown = [word if number % 50 else "edit" for number, word in enumerate(passage, 1)]
    reply = await server.chat(" ".join([*shown, passage[0]]), 160, temperature=0)
    if reply.text.split() != passage[1:]:
        raise server.process.error("did not give the bigram model's greedy reply")
    return reply.tokens_per_s


async def second_question(server: Server, prompts: Prompts) -> float:
    document = prompts.document(1400)
    first, second = (f"{document}\n\nWhat about this?\n{prompts.document(50)}" for _ in range(2))
    await server.chat(first, 1)
    return (await server.chat(second, 1)).ttft_s


HYBRID: dict[Row, Workload] = {
    Row("hybrid-stream", "One stream", "tok/s", 3, BEST_LLAMA): one_stream,
    Row("hybrid-rewrite", "Rewriting", "tok/s", 3, BEST_LLAMA): rewrite,
    Row("hybrid-three", "3 clients", "tok/s", 3, BEST_LLAMA, 3): partial(clients, count=3),
    Row("hybrid-eight", "8 clients", "tok/s", 2, BEST_LLAMA, 8): clients,
    Row("hybrid-prefill", "Prefill", "tok/s", 3, BEST_LLAMA): prefill,
    Row("hybrid-second", "Second question", "s", 1, BEST_LLAMA): second_question,
    Row("hybrid-memory", "Peak memory", "MB", 1, BEST_LLAMA, 8): memory,
}
WINDOWED: dict[Row, Workload] = {
    Row("window-stream", "One stream", "tok/s", 2, BEST_LLAMA): one_stream,
    Row("window-prefill", "Prefill", "tok/s", 2, BEST_LLAMA): prefill,
    Row("window-second", "Second question", "s", 1, BEST_LLAMA): second_question,
}
ROWS = [*HYBRID, *WINDOWED]


async def measure(run: Run, rows: list[Row]) -> AsyncIterator[Result]:
    for model, workloads, tuning in [
        (models.HYBRID_WITH_HEAD, HYBRID, HEAD_TUNING),
        (models.WINDOWED, WINDOWED, []),
    ]:
        async for result in compare_on_shape(run, model, workloads, rows, tuning):
            yield result


async def compare_on_shape(
    run: Run, model: str, workloads: dict[Row, Workload], rows: list[Row], tuning: list[str]
) -> AsyncIterator[Result]:
    if chosen := {row: workload for row, workload in workloads.items() if row in rows}:
        run = replace(run, config=run.all_cores_config(model), tuning=[*run.tuning, *tuning])
        async for result in compare_servers(run, chosen, (LLAMA, TUNED)):
            yield result
