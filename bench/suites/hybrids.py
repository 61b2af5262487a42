"""The kinds of model that people are sent to: a hybrid with a draft head, and a sliding window."""

from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from bench import bigrams, models
from bench.race import Run, Workload
from bench.results import LLAMA, TUNED, Result, Row
from bench.servers import Server
from bench.suites.serving import BEST_LLAMA, clients, memory, one_stream, prefill, race_servers
from bench.texts import Texts

# Beside the usual tuning, which drafts from n-grams.
HEAD_TUNING = ["--spec-type", "draft-mtp"]


async def rewrite(server: Server, texts: Texts) -> float:
    """A made-up model cannot be asked to copy, so it is shown what it will say, with edits."""
    passage = bigrams.passage(texts.vocabulary.n_vocab(), texts.random, 161)
    shown = [word if number % 50 else "edit" for number, word in enumerate(passage, 1)]
    reply = await server.ask(" ".join([*shown, passage[0]]), 160, temperature=0)
    if reply.text.split() != passage[1:]:
        raise server.process.failure("did not say what the made-up model should")
    return reply.speed


async def second_question(server: Server, texts: Texts) -> float:
    document = texts.document(1400)
    first, second = (f"{document}\n\nWhat about this?\n{texts.document(50)}" for _ in range(2))
    await server.ask(first, 1)
    return (await server.ask(second, 1)).wait


HYBRID: dict[Row, Workload] = {
    Row("hybrid-stream", "One stream", "tok/s", 3, BEST_LLAMA): one_stream,
    Row("hybrid-rewrite", "Rewriting", "tok/s", 3, BEST_LLAMA): rewrite,
    Row("hybrid-three", "3 clients", "tok/s", 3, BEST_LLAMA): partial(clients, count=3),
    Row("hybrid-eight", "8 clients", "tok/s", 2, BEST_LLAMA): clients,
    Row("hybrid-prefill", "Prefill", "tok/s", 3, BEST_LLAMA): prefill,
    Row("hybrid-second", "Second question", "s", 1, BEST_LLAMA): second_question,
    Row("hybrid-memory", "Peak memory", "MB", 1, BEST_LLAMA): memory,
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
        async for result in race_shape(run, model, workloads, rows, tuning):
            yield result


async def race_shape(
    run: Run, model: str, workloads: dict[Row, Workload], rows: list[Row], tuning: list[str]
) -> AsyncIterator[Result]:
    if chosen := {row: workload for row, workload in workloads.items() if row in rows}:
        run = replace(run, load=run.full_size(model), tuning=[*run.tuning, *tuning])
        async for result in race_servers(run, chosen, (LLAMA, TUNED)):
            yield result
