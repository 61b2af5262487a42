"""`fireside rerank`: rows of text, ordered by how well they answer a query."""

import heapq
import sys
from collections.abc import Iterator
from operator import itemgetter
from typing import Annotated

import typer

from fireside.cli import client
from fireside.cli.batch.texts import Result, process_texts
from fireside.cli.models.names import complete_model, ensure_model
from fireside.cli.options.groups import INPUT, OUTPUT, Load, expand_groups, option
from fireside.cli.options.rows import Pattern, RowDialect, RowsFile, TruncateRows
from fireside.cli.terminal.output import to_json
from fireside.cli.terminal.plain import report_progress
from fireside.cli.turn import loading
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.requests import RerankRequest, Scores
from fireside.runtime.core.units import plural

commands = typer.Typer()


@commands.command()
@expand_groups
def rerank(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A reranker.", autocompletion=complete_model)
    ],
    query: Annotated[str, typer.Argument(metavar="QUERY", help="What the texts should answer.")],
    file: RowsFile = None,
    *,
    pattern: Pattern = None,
    instruction: Annotated[
        str, option(INPUT, "--instruction TEXT", "What to judge by, for Qwen3's rerankers.")
    ] = "",
    truncate: TruncateRows = False,
    top: Annotated[int | None, option(OUTPUT, "--top N", "Print only the best N.", min=1)] = None,
    dialect: RowDialect,
    load: Load,
) -> None:
    """Print a line of JSON with a score from 0 to 1 for each text, the best first.

    Rows are read as by `embed`. Bad ones come last, each with `error`, and the exit status is 1.

    Examples:
      fireside rerank minilm-reranker 'How do I reset it?' passages.txt --top 3
      fireside rerank minilm-reranker 'waterproof' products.csv -p '{name}: {description}'
    """
    name = ensure_model(model)
    target = loading.target(name, load)
    failed: list[Result] = []

    def score_chunk(texts: list[str]) -> list[Result]:
        request = RerankRequest(target, query, texts, truncate, instruction=instruction)
        list(report_progress(loading.apply_flags(name, load)))
        *_, last = report_progress(client.rerank(request))
        assert isinstance(last, Scores)
        return [{"score": score} for score in last.scores]

    def good_results() -> Iterator[Result]:
        for result in process_texts(file, pattern, dialect, score_chunk):
            if "error" in result:
                failed.append(result)
            else:
                yield result

    best = heapq.nlargest(top or sys.maxsize, good_results(), itemgetter("score"))
    for result in best + failed:
        print(to_json(result))
    if failed:
        raise FiresideError(
            f"{plural(len(failed), 'row')} could not be scored", 'see their "error"'
        )
