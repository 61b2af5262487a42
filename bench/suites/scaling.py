"""Whether a token costs the same at ten times the reply, the prompt and the clients."""

from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from bench.models import tiny_model
from bench.race import Entrant, Run
from bench.results import Comparison, Result, Row
from bench.servers import Fireside, Server
from bench.suites import serving
from bench.texts import Texts

USUAL, TENFOLD = "usual", "ten times"


async def reply(server: Server, texts: Texts, scale: int) -> float:
    endless = {texts.vocabulary.token_eos(): -100}
    answer = await server.ask(texts.task(), 64 * scale, logit_bias=endless)
    return 1e6 / answer.speed


async def prompt(server: Server, texts: Texts, scale: int) -> float:
    # Both sizes draw on one seed, and the shorter document would be the start of the longer.
    texts.random.seed(texts.random.random() * scale)
    return 1e6 / await serving.prefill(server, texts, 300 * scale)


async def clients(server: Server, texts: Texts, scale: int) -> float:
    texts.random.seed(texts.random.random() * scale)
    return 1e6 / await serving.clients(server, texts, 8 * scale, tokens=16)


SIZES = {
    reply: "Reply of 64 and 640 tokens",
    prompt: "Prompt of 300 and 3,000 tokens",
    clients: "8 and 80 clients",
}
COMPARISONS = (Comparison((USUAL,), TENFOLD),)
# The tiny model has next to no attention cost, so its rows show fireside's own overhead.
TINY = {
    Row(f"tiny-{work.__name__}", f"{title}, tiny model", "µs/token", 5, COMPARISONS): work
    for work, title in SIZES.items()
}
REAL = {
    Row(f"real-{work.__name__}", title, "µs/token", 1, COMPARISONS): work
    for work, title in SIZES.items()
}
ROWS = [*TINY, *REAL]


async def measure(run: Run, rows: list[Row]) -> AsyncIterator[Result]:
    tiny = replace(run.load, name="the tiny model", model=tiny_model(run.load.scratch, 2000))
    for load, workloads in [(tiny, TINY), (run.load, REAL)]:
        if chosen := [row for row in rows if row in workloads]:
            async with Fireside(load, "--no-disk-cache") as server:
                for row in chosen:
                    usual = Entrant(server, partial(workloads[row], scale=1))
                    tenfold = Entrant(server, partial(workloads[row], scale=10))
                    yield await run.race(row, {USUAL: usual, TENFOLD: tenfold})
