"""Open the input of `batch`, `embed` or `rerank`: detect its format, and read its rows."""

import re
from codecs import BOM_UTF8
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Literal

from msgspec import Struct

from fireside.cli.inputs.compose import stdin_is_terminal
from fireside.cli.inputs.header import MAX_TITLE_ROWS
from fireside.cli.inputs.json_rows import array_rows, line_rows
from fireside.cli.inputs.row import Row, normalize_name
from fireside.cli.inputs.source import Source
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.documents.formats import may_be_document

Format = Literal["lines", "jsonl", "json", "csv", "tsv", "xlsx"]
# Some programs write CSV under Excel's older suffix.
SUFFIXES: dict[str, Format] = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".xls": "csv"}
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".ods", ".fods", ".numbers")
OBJECT_START = re.compile(r'{\s*"')
ARRAY_START = re.compile(r'\[\s*({\s*)?("|$)|{$')
# A column name in a header line. It starts with neither a space nor a number, either of which
# suggests that the comma before it belongs to a sentence or to a number.
_NAME = r'"?([^\s\d,;|"]|\d{4}|\d+[^\W\d])[^,;\t|"]{0,199}"?'
MARKDOWN_RULE = re.compile(r"\|?( *:?-{3,}:? *\|)+( *:?-{3,}:?)?")
HEADER_LINE = re.compile(rf'({_NAME}|"")?((?P<separator>[,;\t|]){_NAME})+')
# Each row of JSON may bring new keys, so their total is bounded.
MAX_KEYS = 16_384


class Dialect(Struct, frozen=True):
    """The input options that the user gave. A field that is None is detected from the file."""

    format: Format | None = None
    sheet: str | None = None
    header_row: int | None = None
    separator: str | None = None
    quotes: bool | None = None
    encoding: str | None = None


class Rows:
    """An open input. An error in the file as a whole is raised here, before any row runs."""

    def __init__(
        self,
        path: Path | None,
        dialect: Dialect,
        key: str,
        names: Collection[str],
        all_columns: bool = False,
    ) -> None:
        """Open `path`, or stdin for None or `-`.

        A plain line becomes the field `key`, and the user expects the columns in `names`. With
        `all_columns`, a pipe is read to its end first, so that `columns` has every row's keys.
        """
        if path == Path("-"):
            path = None
        if path is None and stdin_is_terminal():
            raise InvalidRequest("there is no input", f"name a file, or pipe in one {key} a line")
        source = Source(path, dialect.encoding)
        if all_columns:
            source.spool()
        self.name = source.name
        # The format None means plain lines, any of which may be a JSON object.
        self.format = dialect.format or _detect_format(source, dialect, key, names)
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
        self.needs_bom = (
            self.format == "xlsx" or source.head.startswith(BOM_UTF8) or source.encoding != "utf-8"
        )

    @property
    def is_table(self) -> bool:
        return self.format in ("csv", "tsv", "xlsx")

    def has(self, name: str) -> bool:
        return normalize_name(name) in map(normalize_name, self.columns)

    def __iter__(self) -> Iterator[Row]:
        return self._rows

    def _open(
        self, source: Source, dialect: Dialect, key: str, names: Collection[str]
    ) -> Iterator[Row]:
        if dialect.sheet is not None and self.format != "xlsx":
            raise InvalidRequest(f"{self.name} is not a workbook", "drop --sheet")
        if self.is_table or self.format == "json":
            source.spool()
        if self.is_table:
            return self._open_table(source, dialect, key, names)
        if self.format == "json":
            read = partial(array_rows, source, key)
        else:
            read = partial(line_rows, source, key, self.format)
        rows = read()
        first = list(islice(rows, 1))
        if first and dialect.format is None and _may_hold_rows(first[0], key, names):
            first += islice(rows, 1)
            if len(first) == 1:
                raise InvalidRequest(
                    f"{self.name} is one JSON object, which may hold the rows inside it",
                    "take them out, as with jq -c '.data[]' or pandas' orient='records';"
                    f" if it is one row, pass --format {self.format or 'jsonl'}",
                )
        scanned = first if source.is_stream else chain(first, rows)
        keys: dict[str, None] = {}
        count = 0
        for row in scanned:
            count += 1
            if len(keys) <= MAX_KEYS:
                keys |= dict.fromkeys(row.fields)
        if not count:
            raise InvalidRequest(f"{self.name} is empty", f"give one {key} a line")
        self.columns = list(keys) or [key]
        if source.is_stream:
            return chain(scanned, rows)
        self.total = count
        return read()

    def _open_table(
        self, source: Source, dialect: Dialect, key: str, names: Collection[str]
    ) -> Iterator[Row]:
        from fireside.cli.inputs.tables import Table

        if not source.head:
            raise InvalidRequest(f"{self.name} is empty", "give a header, and rows below it")
        expected = names or [key]
        if self.format == "xlsx":
            from fireside.cli.inputs.workbook import sheet_reader

            read = sheet_reader(source, dialect.sheet, names)
        else:
            from fireside.cli.inputs.delimited import SEPARATORS, detect_layout, read_cells

            # TSV need not be quoted, so its cells may well hold the other separators.
            has_tabs = self.format == "tsv" and any("\t" in line for line in source.first_lines())
            separators = dialect.separator or ("\t" if has_tabs else SEPARATORS)
            layout = detect_layout(source, separators, dialect.quotes, expected, dialect.header_row)
            self.separator = layout.separator
            read = partial(read_cells, source, layout)
        table = Table(self.name, read, expected, dialect.header_row, self.format == "xlsx")
        self.columns, self.total = table.columns, table.total
        return iter(table)


def _may_hold_rows(row: Row, key: str, names: Collection[str]) -> bool:
    """Whether the row's used fields hold a list or an object of several items."""
    named = [row.get(name) for name in names or [key] if row.key(name)]
    return row.key("messages") is None and any(
        isinstance(value, list | dict) and len(value) > 1 for value in named or row.fields.values()
    )


def _detect_format(
    source: Source, dialect: Dialect, key: str, names: Collection[str]
) -> Format | None:
    # The reader of workbooks refuses any other document, and says what it is.
    if may_be_document(source.head, source.name) or source.suffix in WORKBOOK_SUFFIXES:
        return "xlsx"
    top = source.first_lines()[: MAX_TITLE_ROWS + 1] or [""]
    first = top[0]
    if ARRAY_START.match(first):
        return "json"
    if source.suffix == ".json":
        # Many `.json` files hold JSON Lines.
        return "jsonl" if first.startswith("{") and first.endswith("}") else "json"
    if source.suffix in (".jsonl", ".ndjson") or OBJECT_START.match(first):
        return "jsonl"
    if source.suffix in SUFFIXES:
        return SUFFIXES[source.suffix]
    if dialect.separator or dialect.header_row is not None or dialect.quotes is not None:
        return "csv"
    return "csv" if _has_header(top, key, names, source.name) else None


def _has_header(top: list[str], key: str, names: Collection[str], file: str) -> bool:
    """Whether text with no telling suffix is a table, and not plain lines."""

    def cells(line: str) -> set[str]:
        return {normalize_name(cell.strip('" ')) for cell in re.split(r"[,;\t|]", line)}

    if any(map(MARKDOWN_RULE.fullmatch, top)):
        raise InvalidRequest(
            f"{file} has a Markdown table", "save that as CSV, or pass --format lines"
        )
    # Plain lines have no column but `key`.
    expected = set(map(normalize_name, names)) - {key}
    if any(cells(line) & expected for line in [top[0], *filter(HEADER_LINE.fullmatch, top)]):
        return True
    header = HEADER_LINE.fullmatch(top[0])
    if header and key in cells(top[0]):
        return True
    if len(top) > 1 and (
        normalize_name(top[0]) == key or (header and header["separator"] in top[1])
    ):
        raise InvalidRequest(
            f"{file} begins with {top[0][:50]!r}, which may be a header or a row",
            "say which with --format csv or --format lines",
        )
    return False
