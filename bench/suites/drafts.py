"""Decode speed with and without a draft model."""

from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from bench.models import model_path
from bench.prompts import Prompts
from bench.results import Comparison, Result, Row
from bench.runner import Contender, Run, Workload
from bench.servers import Fireside, Server

WITHOUT_DRAFT, WITH_DRAFT = "alone", "with --draft"
COMPARISONS = (Comparison((WITHOUT_DRAFT,), WITH_DRAFT),)


async def prose(server: Server, prompts: Prompts) -> float:
    return (await server.chat(prompts.task(), 64)).tokens_per_s


async def code(server: Server, prompts: Prompts) -> float:
    """Generate code greedily, which gives a draft model its highest acceptance rate."""
    prompt = f"Write a Python function called `{prompts.function()[0]}`, with a docstring."
    return (await server.chat(prompt, 64, temperature=0)).tokens_per_s


WORKLOADS: dict[Row, Workload] = {
    Row("draft-prose", "Fresh prose", "tok/s", 6, COMPARISONS): prose,
    Row("draft-code", "Fresh code, greedy", "tok/s", 6, COMPARISONS): code,
}
ROWS = list(WORKLOADS)


async def measure(run: Run, rows: list[Row]) -> AsyncIterator[Result]:
    draft = run.config.model
    config = replace(
        run.config, name=Path(run.draft_target).name, model=model_path(run.draft_target)
    )
    async with (
        Fireside(config, "--no-disk-cache") as without_draft,
        Fireside(config, "--no-disk-cache", "--draft", draft) as with_draft,
    ):
        for row in rows:
            workload = WORKLOADS[row]
            contenders = {
                WITHOUT_DRAFT: Contender(without_draft, workload),
                WITH_DRAFT: Contender(with_draft, workload),
            }
            result = await run.run_rounds(row, contenders)
            result.model = f"{run.config.name} drafting for {result.model}"
            yield result
