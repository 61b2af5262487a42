"""`fireside embed`: a vector for each row of text."""

from typing import Annotated

import typer

from fireside.cli import client
from fireside.cli.batch.texts import Result, process_texts
from fireside.cli.models.names import complete_model, ensure_model
from fireside.cli.options.groups import Load, expand_groups
from fireside.cli.options.rows import Pattern, RowDialect, RowsFile, TruncateRows
from fireside.cli.terminal.output import to_json
from fireside.cli.terminal.plain import report_progress
from fireside.cli.turn import loading
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.requests import Embeddings, EmbedRequest

commands = typer.Typer()


@commands.command()
@expand_groups
def embed(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="An embedding model.", autocompletion=complete_model),
    ],
    file: RowsFile = None,
    *,
    pattern: Pattern = None,
    truncate: TruncateRows = False,
    dialect: RowDialect,
    load: Load,
) -> None:
    """Print a line of JSON with a unit-length vector for each text, in their order.

    A row is a plain line, or a record of JSON or of a table, with `text` or the cells that -p
    picks. A bad row gives a result with `error`, the rest still run, and the exit status is 1.

    Examples:
      fireside embed minilm sentences.txt > vectors.jsonl
      fireside embed minilm products.csv -p '{name}: {description}' > vectors.jsonl
    """
    name = ensure_model(model)
    target = loading.target(name, load)

    def embed_chunk(texts: list[str]) -> list[Result]:
        list(report_progress(loading.apply_flags(name, load)))
        *_, last = report_progress(client.embed(EmbedRequest(target, [*texts], truncate)))
        assert isinstance(last, Embeddings)
        return [{"embedding": vector} for vector in last.vectors]

    total = failed = 0
    for result in process_texts(file, pattern, dialect, embed_chunk):
        print(to_json(result), flush=True)
        total += 1
        if "error" in result:
            failed += 1
    if failed:
        raise FiresideError(f"{failed:,} of {total:,} rows failed", 'see their "error"')
