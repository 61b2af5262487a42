"""`fireside embed`: a vector for each line of text."""

import sys
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from fireside.cli import client
from fireside.cli.asking import INPUT
from fireside.cli.models import complete_model, ensure
from fireside.cli.options import Load, grouped, option
from fireside.cli.output import to_json
from fireside.cli.rows import Row, read_rows
from fireside.runtime.errors import ContextOverflow, FiresideError
from fireside.runtime.request import EmbedRequest, Target

ROWS_AT_ONCE = 64

commands = typer.Typer()


@commands.command()
@grouped
def embed(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="An embedding model.", autocompletion=complete_model),
    ],
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="The texts. Left out, stdin.")
    ] = None,
    *,
    truncate: Annotated[
        bool, option(INPUT, "--truncate", "Cut a text that is too long, instead of refusing it.")
    ] = False,
    load: Load,
) -> None:
    """Print a line of JSON with a unit-length vector for each text, in their order.

    A row is a plain line, or a JSON object with `text` and perhaps `id`. A bad row gives a result
    with `error`, the rest still run, and the exit status is 1.

    Examples:
      fireside embed minilm sentences.txt > vectors.jsonl
    """
    target = Target(ensure(model), load)
    rows = read_rows(file, ("text",))
    total = failed = 0
    while chunk := list(islice(rows, ROWS_AT_ONCE)):
        for row, outcome in zip(chunk, _outcomes(chunk, target, truncate), strict=True):
            print(to_json({"id": row.id, "text": row.fields.get("text")} | outcome))
            total += 1
            failed += "error" in outcome
        sys.stdout.flush()
    if failed:
        raise FiresideError(f"{failed:,} of {total:,} rows failed", 'see their "error"')


def _outcomes(rows: list[Row], target: Target, truncate: bool) -> list[dict[str, object]]:
    """Embed the rows together, and when one is at fault, halve them to find it."""
    texts = [row.fields.get("text") for row in rows]
    if all(isinstance(text, str) and text.strip() for text in texts):
        try:
            vectors = client.embed(EmbedRequest(target, [*map(str, texts)], truncate)).vectors
            return [{"embedding": vector} for vector in vectors]
        except ContextOverflow as error:
            problem = f"{error.message}; shorten it, or pass --truncate"
    else:
        problem = rows[0].problem or '"text" must be a string that is not empty'
    if len(rows) == 1:
        return [{"error": problem}]
    half = len(rows) // 2
    return _outcomes(rows[:half], target, truncate) + _outcomes(rows[half:], target, truncate)
