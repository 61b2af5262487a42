"""Rows from a grid of cells."""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice

from fireside.cli.inputs.header import Cells, distinct, find_header
from fireside.cli.inputs.row import Row, fault_in
from fireside.cli.terminal.output import note
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.documents.spreadsheet.grid import MAX_COLUMNS, letters

SAMPLE_ROWS = 200


class Table:
    """The rows below a header, which can be read again and again."""

    def __init__(
        self,
        name: str,
        read: Callable[[], Iterable[Cells]],
        names: Collection[str],
        header_row: int | None,
        is_sheet: bool,
    ) -> None:
        """`names` are columns that the user expects. `header_row` is 0 if there is no header."""
        self._read = read
        header = self._header(name, names, header_row, is_sheet)
        if header.problem:
            raise InvalidRequest(f"{name} has a bad header: {header.problem}")
        self._header_line = header.line
        # In text, cells beyond the header's end come from a separator that was not quoted.
        self._width = len(header.values) if header.values and not is_sheet else MAX_COLUMNS
        used: set[int] = set()
        self.total = 0
        for row in self._body():
            used.update(column for column in row.filled if column < self._width)
            self.total += 1
        if not self.total:
            raise InvalidRequest(
                f"{name} has a header and no rows", "if that is a row, pass --header-row 0"
            )
        named, unnamed = sorted(header.filled), sorted(used - header.filled)
        titles = distinct(map(header.cell, named))
        titles += distinct(map(letters, unnamed), beside=titles)
        self._columns = dict(sorted(zip(named + unnamed, titles, strict=True)))
        self.columns = list(self._columns.values())

    def __iter__(self) -> Iterator[Row]:
        width = max(self._columns, default=0) + 1
        for number, row in enumerate(self._body(), 1):
            cells = row.values + [""] * (width - len(row.values))
            fields = {name: cells[at] for at, name in self._columns.items()}
            yield Row(number, fields, row.problem or self._overflow(row))

    def _header(
        self, name: str, names: Collection[str], header_row: int | None, is_sheet: bool
    ) -> Cells:
        sample = list(islice(_filled(self._read()), SAMPLE_ROWS))
        if not sample:
            raise InvalidRequest(f"{name} is empty", "give a header, and rows below it")
        if header_row == 0:
            return Cells(0, [])
        if header_row:
            header = next((row for row in _filled(self._read()) if row.line >= header_row), None)
            if not header or header.line != header_row:
                raise InvalidRequest(f"row {header_row:,} of {name} is empty", "count rows from 1")
            return header
        if is_sheet:
            # A sheet's rows end at their last value, so a short one is no sign of a title.
            width = max(len(row.values) for row in sample)
            for row in sample:
                row.values = row.values + [""] * (width - len(row.values))
        header = find_header(sample, names, name)
        if header is not sample[0]:
            note(f"{name} has its header in {header}; the title above it is left out")
        return header

    def _overflow(self, row: Cells) -> str:
        surplus = row.values[self._width :]
        # An empty last cell may have been pushed out by a comma in a sentence.
        is_shifted = surplus and any(value.startswith(" ") for value in row.values[1 : self._width])
        if not (is_shifted or "".join(surplus).strip()):
            return ""
        return (
            f"{row} has {len(row.values):,} cells, and the header {self._width:,};"
            " put quotes around a cell that holds the separator"
        )

    def _body(self) -> Iterator[Cells]:
        return (row for row in _filled(self._read()) if row.line > self._header_line)


def _filled(rows: Iterable[Cells]) -> Iterator[Cells]:
    """The rows that are not blank. One that cannot be written out again loses its cells."""
    next_line = 1
    for row in rows:
        text = "".join(row.values)
        if len(row.values) > MAX_COLUMNS:
            row = Cells(row.line, [], f"row {row.line:,} has more than {MAX_COLUMNS:,} cells")
        elif fault := fault_in(text, f"row {row.line:,}"):
            row = Cells(row.line, [], fault)
        if row.problem or text.strip():
            row.after_blank = row.line > next_line
            next_line = row.line + row.line_count
            yield row
