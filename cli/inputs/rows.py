"""The input of `batch`, `embed` and `rerank`: which kind of file it is, and its rows."""

import os
import re
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Literal

from msgspec import Struct

from fireside.cli.inputs.jsonrows import array_rows, line_rows
from fireside.cli.inputs.row import Row, folded
from fireside.cli.inputs.source import Source
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.pdf import is_pdf

Format = Literal["lines", "jsonl", "json", "csv", "tsv", "xlsx"]
# Some programs write separated text under Excel's older suffix.
SUFFIXES: dict[str, Format] = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".xls": "csv"}
# A ZIP archive's first bytes, and those of Excel's older container.
WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
OBJECT_START = re.compile(r'{\s*"')
ARRAY_START = re.compile(r'\[\s*{\s*("|$)|[\[{]$')
# Rows of JSON could each bring new keys without end.
MAX_KEYS = 16_384


class Dialect(Struct, frozen=True):
    """What the user has said of the file. None leaves it to be found out."""

    format: Format | None = None
    sheet: str | None = None
    header_row: int | None = None
    separator: str | None = None


class Rows:
    """An open input. A fault of the whole file is raised here, before any row is worked on."""

    def __init__(
        self,
        path: Path | None,
        dialect: Dialect,
        key: str,
        names: Collection[str],
        all_columns: bool = False,
    ) -> None:
        """`path` is None or `-` for stdin. `key` names a plain line, and `names` are expected.

        With `all_columns`, a pipe is read to its end first, so that `columns` has every row's keys.
        """
        if path == Path("-"):
            path = None
        if path is None and os.isatty(0):
            raise InvalidRequest("there is no input", f"name a file, or pipe in one {key} a line")
        source = Source(path)
        if all_columns:
            source.keep()
        self.name = source.name
        # None is plain lines, any of which may be a JSON object.
        self.format = dialect.format or _format_of(source, dialect, names)
        # A table's columns, or the keys of JSON rows. Of a stream, only the first row's are known.
        self.columns: list[str] = []
        self.total: int | None = None
        self.separator = ","
        self._rows = self._open(source, dialect, key, names)
        if all_columns and len(self.columns) > MAX_KEYS:
            raise InvalidRequest(
                f"the rows of {self.name} have more than {MAX_KEYS:,} different keys",
                "write the results as JSON Lines",
            )
        # Whether it came from a program that needs a byte-order mark to recognise UTF-8.
        self.wants_mark = self.format == "xlsx" or source.has_mark or source.encoding != "utf-8"

    @property
    def is_table(self) -> bool:
        return self.format in ("csv", "tsv", "xlsx")

    def has(self, name: str) -> bool:
        return folded(name) in map(folded, self.columns)

    def __iter__(self) -> Iterator[Row]:
        return self._rows

    def _open(
        self, source: Source, dialect: Dialect, key: str, names: Collection[str]
    ) -> Iterator[Row]:
        if dialect.sheet is not None and self.format != "xlsx":
            raise InvalidRequest(f"{self.name} is not a workbook", "drop --sheet")
        if self.is_table or self.format == "json":
            source.keep()
        if self.is_table:
            return self._table(source, dialect, names or [key])
        if self.format == "json":
            read = partial(array_rows, source, key)
        else:
            read = partial(line_rows, source, key, self.format != "jsonl", self.format != "lines")
        rows = read()
        surveyed = list(islice(rows, 1)) if source.is_stream else rows
        keys: dict[str, str] = {}
        count = 0
        for row in surveyed:
            count += 1
            if len(keys) <= MAX_KEYS:
                keys |= {folded(name): name for name in row.fields if folded(name) not in keys}
        if not count:
            raise InvalidRequest(f"{self.name} is empty", f"give one {key} a line")
        self.columns = list(keys.values()) or [key]
        if source.is_stream:
            return chain(surveyed, rows)
        self.total = count
        return read()

    def _table(self, source: Source, dialect: Dialect, names: Collection[str]) -> Iterator[Row]:
        from fireside.cli.inputs.tables import Table, separated, separator_of

        if not source.head:
            raise InvalidRequest(f"{self.name} is empty", "give a header, and rows below it")
        if self.format == "xlsx":
            from fireside.cli.inputs.workbook import sheet_reader

            read = sheet_reader(source, dialect.sheet, names)
        else:
            usual = "\t" if self.format == "tsv" else ","
            self.separator = dialect.separator or separator_of(source, usual, names)
            read = partial(separated, source, self.separator)
        table = Table(self.name, read, names, dialect.header_row)
        self.columns, self.total = table.columns, table.total
        return iter(table)


def _format_of(source: Source, dialect: Dialect, names: Collection[str]) -> Format | None:
    if source.head.startswith(WORKBOOK_STARTS) or source.suffix == ".xlsx":
        return "xlsx"
    if is_pdf(source.head):
        raise InvalidRequest(
            f"{source.name} is a PDF, which has no rows", "ask about it with `fireside chat -f`"
        )
    first = source.first_line()
    if ARRAY_START.match(first):
        return "json"
    if source.suffix == ".json":
        # Many files of that name hold JSON Lines.
        return "jsonl" if first.startswith("{") and first.endswith("}") else "json"
    if source.suffix in (".jsonl", ".ndjson") or OBJECT_START.match(first):
        return "jsonl"
    if source.suffix in SUFFIXES:
        return SUFFIXES[source.suffix]
    # A pipe has no suffix, but a first line that names the expected columns is a header.
    cells = {folded(cell.strip('" ')) for cell in re.split(r"[,;\t|]", first)}
    is_header = not cells.isdisjoint(map(folded, names))
    return "csv" if is_header or dialect.separator or dialect.header_row is not None else None
