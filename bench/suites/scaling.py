"""Whether a token costs the same at ten times the reply, the prompt and the clients."""

from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from bench.models import tiny_model
from bench.prompts import Prompts
from bench.results import Comparison, Result, Row
from bench.runner import Contender, Run
from bench.servers import Fireside, Server
from bench.suites import serving

USUAL, TENFOLD = "usual", "ten times"


async def reply(server: Server, prompts: Prompts, scale: int) -> float:
    ban_eos = {prompts.vocabulary.token_eos(): -100}
    answer = await server.chat(prompts.task(), 64 * scale, logit_bias=ban_eos)
    return 1e6 / answer.tokens_per_s


async def prompt(server: Server, prompts: Prompts, scale: int) -> float:
    # Both sizes draw on one seed, and the shorter document would be the start of the longer.
    prompts.random.seed(prompts.random.random() * scale)
    return 1e6 / await serving.prefill(server, prompts, 300 * scale)


async def clients(server: Server, prompts: Prompts, scale: int) -> float:
    prompts.random.seed(prompts.random.random() * scale)
    return 1e6 / await serving.clients(server, prompts, 8 * scale, tokens=16)


SIZES = {
    reply: "Reply of 64 and 640 tokens",
    prompt: "Prompt of 300 and 3,000 tokens",
    clients: "8 and 80 clients",
}
COMPARISONS = (Comparison((USUAL,), TENFOLD),)
# The tiny model has next to no attention cost, so its rows show fireside's own overhead.
TINY = {
    Row(f"tiny-{workload.__name__}", f"{title}, tiny model", "µs/token", 5, COMPARISONS): workload
    for workload, title in SIZES.items()
}
REAL = {
    Row(f"real-{workload.__name__}", title, "µs/token", 1, COMPARISONS): workload
    for workload, title in SIZES.items()
}
ROWS = [*TINY, *REAL]


async def measure(run: Run, rows: list[Row]) -> AsyncIterator[Result]:
    tiny = replace(run.config, name="the tiny model", model=tiny_model(run.config.scratch, 2000))
    for config, workloads in [(tiny, TINY), (run.config, REAL)]:
        if selected := [row for row in rows if row in workloads]:
            async with Fireside(config, "--no-disk-cache") as server:
                for row in selected:
                    usual = Contender(server, partial(workloads[row], scale=1))
                    tenfold = Contender(server, partial(workloads[row], scale=10))
                    yield await run.run_rounds(row, {USUAL: usual, TENFOLD: tenfold})
