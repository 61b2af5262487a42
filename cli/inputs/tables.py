"""Rows from a grid of cells, and the grid that CSV or TSV holds."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice

from fireside.cli.inputs.files import MAX_CHARACTERS
from fireside.cli.inputs.header import Cells, distinct, find_header, letters
from fireside.cli.inputs.row import Row, fault_in, folded
from fireside.cli.inputs.source import Source
from fireside.cli.terminal.output import note
from fireside.runtime.core.errors import InvalidRequest

SEPARATORS = [",", ";", "\t", "|"]
SAMPLE_ROWS = 200
SAMPLE_CHARACTERS = 20_000
# Excel's own limit.
MAX_COLUMNS = 16_384


class Table:
    """The rows below a header, which can be read again and again."""

    def __init__(
        self,
        name: str,
        read: Callable[[], Iterable[Cells]],
        names: Collection[str],
        header_row: int | None,
    ) -> None:
        """`names` are columns that the user expects. `header_row` is 0 if there is no header."""
        self._read = read
        sample = list(islice(_filled(read()), SAMPLE_ROWS))
        if not sample:
            raise InvalidRequest(f"{name} is empty", "give a header, and rows below it")
        if header_row is None:
            header = find_header(sample, names, name)
            if header and header is not sample[0]:
                note(f"{name} has its header in {header}; what is above it is left out")
        else:
            header = next((row for row in sample if row.line == header_row), None)
            if header_row and not header:
                raise InvalidRequest(f"row {header_row:,} of {name} is empty", "count rows from 1")
        if header and header.problem:
            raise InvalidRequest(f"{name} has a bad header: {header.problem}")
        self._header_line = header.line if header else 0
        titles = header.values if header else []
        used = set(header.filled if header else ())
        # Cells beyond the header's end are a fault of their row.
        self._width = len(titles) or MAX_COLUMNS
        self.total = 0
        for row in self._body():
            used.update(column for column in row.filled if column < self._width)
            self.total += 1
        if not self.total:
            raise InvalidRequest(
                f"{name} has a header and no rows", "if that is a row, pass --header-row 0"
            )
        # A column with no title gets its letter, after the titles have taken their names.
        named = {at: title for at, title in enumerate(titles) if title}
        named |= {at: letters(at) for at in sorted(used - named.keys())}
        self._columns = dict(sorted(zip(named, distinct(named.values()), strict=True)))
        self.columns = list(self._columns.values())

    def __iter__(self) -> Iterator[Row]:
        width = max(self._columns, default=0) + 1
        for number, row in enumerate(self._body(), 1):
            if row.problem:
                yield Row(number, problem=row.problem)
                continue
            cells = row.values + [""] * (width - len(row.values))
            fields = {name: cells[at] for at, name in self._columns.items()}
            problem = ""
            if any(cells[self._width :]):
                problem = (
                    f"{row} has {len(cells):,} cells, and the header {self._width:,};"
                    " put quotes around a cell that holds the separator"
                )
            yield Row(number, fields, problem)

    def _body(self) -> Iterator[Cells]:
        return (row for row in _filled(self._read()) if row.line > self._header_line)


def _filled(rows: Iterable[Cells]) -> Iterator[Cells]:
    after_blank = False
    for row in rows:
        row.values = [value.strip() for value in row.values]
        text = "".join(row.values)
        if len(row.values) > MAX_COLUMNS:
            row.problem = f"row {row.line:,} has more than {MAX_COLUMNS:,} cells"
        if problem := row.problem or fault_in(text, f"row {row.line:,}"):
            yield Cells(row.line, [], problem, after_blank)
        # A table that was copied from a chat ends with its fence.
        elif text and text != "```":
            row.after_blank = after_blank
            yield row
        after_blank = not text


def separator_of(source: Source, usual: str, names: Collection[str]) -> str:
    with source.text() as file:
        sample = file.read(SAMPLE_CHARACTERS).replace("\0", "").removeprefix("\ufeff")
    if told := re.match(r'"?sep=(.)', sample):
        return told[1]
    if len(sample) > SAMPLE_CHARACTERS // 2:
        sample = sample.rpartition("\n")[0] or sample
    present = [separator for separator in SEPARATORS if separator in sample]
    # A file of tabs need not quote, so its text may well hold commas.
    if usual == "\t" and ("\t" in sample or not _heads_columns(sample)):
        return usual
    # In a table of one column, any other mark is part of the text.
    is_one_column = folded(sample.partition("\n")[0].strip()) in map(folded, names)
    if is_one_column or present in ([], [usual]):
        return usual
    from clevercsv import Detector

    dialect = Detector().detect(sample.replace("\udcff", "?"), delimiters=present)
    return dialect.delimiter if dialect and dialect.delimiter else usual


def _heads_columns(sample: str) -> bool:
    return bool(re.match(r"[^\n]*\S[,;|]\S", sample))


def separated(source: Source, separator: str) -> Iterator[Cells]:
    """The records of CSV or TSV, each of which may span lines."""
    csv.field_size_limit(MAX_CHARACTERS)
    lines: list[str] = []

    def noted() -> Iterator[str]:
        for line in source.lines():
            lines.append(line)
            yield line

    reader = csv.reader(noted(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        first = reader.line_num + 1
        lines.clear()
        try:
            yield Cells(first, next(reader))
        except StopIteration:
            return
        except csv.Error:
            # Most programs write tabs with no quoting, so there a quote is only text.
            if separator == "\t":
                yield from (Cells(at, line.split("\t")) for at, line in enumerate(lines, first))
                continue
            if len(lines[-1]) > MAX_CHARACTERS:
                yield Cells(first, [], fault_in(lines[-1], f"row {first:,}"))
            elif len(lines) == 1:
                yield Cells(first, [], f'row {first:,} has a stray quote; write "" inside quotes')
            else:
                raise InvalidRequest(
                    f"line {first:,} of {source.name} opens a quote that is not properly closed",
                    'close it, and write "" for a quote inside; or pass --format lines',
                ) from None
