"""The options that say how to read a file of rows."""

from pathlib import Path
from typing import Annotated

import typer

from fireside.cli.inputs.rows import Dialect, Format
from fireside.cli.options.groups import INPUT, Encoding, Group, option
from fireside.runtime.core.errors import InvalidRequest

TABLE = "Rows (unless given: found from the file)"


def _dialect(
    kind: Annotated[
        Format | None,
        option(
            TABLE, "--format KIND", "lines, jsonl, json, csv, tsv or xlsx.", case_sensitive=False
        ),
    ] = None,
    sheet: Annotated[str | None, option(TABLE, "--sheet NAME", "The workbook's sheet.")] = None,
    header_row: Annotated[
        int | None,
        option(TABLE, "--header-row N", "The header's row; 0 names the columns A, B, C.", min=0),
    ] = None,
    separator: Annotated[
        str | None, option(TABLE, "--separator CHAR", "What stands between a table's cells.")
    ] = None,
    quotes: Annotated[
        bool | None,
        option(TABLE, "--quotes/--no-quotes", "Whether quotes enclose cells, or are only text."),
    ] = None,
    encoding: Encoding = None,
) -> Dialect:
    if separator in ("\\t", "tab"):
        separator = "\t"
    if separator is not None and (len(separator) != 1 or separator in '"\r\n '):
        raise InvalidRequest(
            "--separator is one character, but not a quote, a space or a line end",
            "write --separator ';' or --separator tab",
        )
    return Dialect(kind, sheet, header_row, separator, quotes, encoding)


RowDialect = Annotated[Dialect, Group(_dialect)]
RowsFile = Annotated[
    Path | None,
    typer.Argument(metavar="FILE", help="Lines, JSON, CSV or a workbook. Left out, stdin."),
]
TruncateRows = Annotated[
    bool, option(INPUT, "--truncate", "Cut a text that is too long, instead of refusing it.")
]
Pattern = Annotated[
    str | None, option(INPUT, "-p --prompt TEXT", "Each row's text, with {column} for a cell.")
]
