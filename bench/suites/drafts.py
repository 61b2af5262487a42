"""What a draft model gains or costs."""

from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from bench.models import locate
from bench.race import Entrant, Run, Workload
from bench.results import Comparison, Result, Row
from bench.servers import Fireside, Server
from bench.texts import Texts

PLAIN, DRAFTED = "alone", "with --draft"
COMPARISONS = (Comparison((PLAIN,), DRAFTED),)


async def prose(server: Server, texts: Texts) -> float:
    return (await server.ask(texts.task(), 64)).speed


async def code(server: Server, texts: Texts) -> float:
    """Greedy and predictable, which is where drafts are most often right."""
    prompt = f"Write a Python function called `{texts.function()[0]}`, with a docstring."
    return (await server.ask(prompt, 64, temperature=0)).speed


WORKLOADS: dict[Row, Workload] = {
    Row("draft-prose", "Fresh prose", "tok/s", 6, COMPARISONS): prose,
    Row("draft-code", "Fresh code, greedy", "tok/s", 6, COMPARISONS): code,
}
ROWS = list(WORKLOADS)


async def measure(run: Run, rows: list[Row]) -> AsyncIterator[Result]:
    draft = run.load.model
    load = replace(run.load, name=Path(run.drafted).name, model=locate(run.drafted))
    async with (
        Fireside(load, "--no-disk-cache") as plain,
        Fireside(load, "--no-disk-cache", "--draft", draft) as drafted,
    ):
        for row in rows:
            workload = WORKLOADS[row]
            entrants = {PLAIN: Entrant(plain, workload), DRAFTED: Entrant(drafted, workload)}
            result = await run.race(row, entrants)
            result.model = f"{run.load.name} drafting for {result.model}"
            yield result
