"""A sparse grid of a sheet's text, whose memory grows only with the filled cells."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from msgspec import Struct

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.documents.cells import MAX_COLUMNS, MAX_ROWS, Cells, column_letters
from fireside.runtime.documents.extract import merged_cell_filler

# The limit on cells that merges and repeats fill, since those take no space in the file.
MAX_COPIES = 10**7
UNCALCULATED = (
    "is a formula with no stored value",
    "open the workbook in a spreadsheet program, recalculate it and save it",
)
GRAPHIC = "[An image or a chart, which is not shown]"


class Area(NamedTuple):
    """A range of cells. Rows count from 1 and columns from 0, and both ends are included."""

    top: int
    left: int
    bottom: int
    right: int


class Grid:
    def __init__(self, file: str) -> None:
        self._file = file
        self._copies = 0
        self._rows: dict[int, list[str]] = {}
        # By row, and then by column.
        self._problems: dict[int, dict[int, str]] = {}
        self.merged: list[Area] = []
        # By row and column.
        self.comments: dict[tuple[int, int], str] = {}
        # What the sheet has beside its cells: text boxes, charts and images.
        self.extras: list[str] = []

    @property
    def height(self) -> int:
        """The number of rows that are not empty."""
        return len(self._rows)

    def put(self, row: int, column: int, text: str) -> None:
        if not text or text.isspace():
            return
        if not (0 < row <= MAX_ROWS and 0 <= column < MAX_COLUMNS):
            raise ValueError("a cell lies outside the sheet")
        values = self._rows.setdefault(row, [])
        if column < len(values):
            values[column] = text
        else:
            values += [""] * (column - len(values))
            values.append(text)

    def fill(self, rows: Sequence[int], columns: Sequence[int], text: str) -> None:
        if not text or text.isspace():
            return
        self._copies += max(len(rows) * len(columns) - 1, 0)
        if self._copies > MAX_COPIES:
            raise InvalidRequest(
                f"{self._file} repeats or merges values into more than {MAX_COPIES:,} cells",
                "clear what lies outside its table, or save the sheet as CSV",
            )
        for row, column in product(rows, columns):
            self.put(row, column, text)

    def put_unreadable(self, rows: range, column: int, text: str, reason: tuple[str, str]) -> None:
        """Add a cell that fails these rows. `reason` is a cause and a hint."""
        self.fill(rows, [column], text)
        self._set_problem(
            rows, column, f"cell {column_letters(column)}{rows[0]} {'; '.join(reason)}"
        )

    def _set_problem(self, rows: Sequence[int], column: int, problem: str) -> None:
        for row in rows:
            self._problems.setdefault(row, {})[column] = problem

    def rows(self, as_document: bool = False) -> Iterator[Cells]:
        """Yield the rows that are not empty, in order, each up to its last filled cell.

        In a document, which is read whole, comments join their cells and no amount is repeated.
        """
        if self.merged:
            self._spread_merged(merged_cell_filler if as_document else str)
        if as_document:
            for (row, column), comment in self.comments.items():
                self.put(row, column, f"{self._text(row, column)} [comment: {comment}]".lstrip())
        for number in sorted(self._rows):
            values = self._rows[number]
            while values and not values[-1]:
                values.pop()
            if values:
                problems = self._problems.get(number, {})
                yield Cells(number, values, next(iter(problems.values()), ""))

    def _text(self, row: int, column: int) -> str:
        return "".join(self._rows.get(row, [])[column : column + 1])

    def _spread_merged(self, copy: Callable[[str], str]) -> None:
        """Give a merged cell's value to each record and column that it spans.

        A row that holds nothing else stays empty. The value reaches only columns that have a cell
        further up, so that a title across a table does not come to look like its header.
        """
        row_numbers = sorted(self._rows)
        cleared = []
        for area in self.merged:
            start = bisect_left(row_numbers, area.top)
            rows = row_numbers[start : bisect_right(row_numbers, area.bottom)]
            cleared.append((area, rows, *self._clear_area(area, rows)))
        self.merged = []
        for area, _, text, _ in cleared:
            self.put(area.top, area.left, text)
        counts = {number: sum(map(bool, self._rows[number])) for number in row_numbers}
        first_rows = {
            column: number
            for number in reversed(row_numbers)
            for column, text in enumerate(self._rows[number])
            if text
        }
        used = sorted(first_rows)
        for area, rows, text, problem in cleared:
            spanned = used[bisect_right(used, area.left) : bisect_right(used, area.right)]
            columns = [area.left, *(column for column in spanned if first_rows[column] < area.top)]
            records = [row for row in rows if counts[row] > (1 if row == area.top else 0)]
            self.fill(records, columns, copy(text))
            self.put(area.top, area.left, text)
            if problem:
                self._set_problem([area.top, *records], area.left, problem)

    def _clear_area(self, area: Area, rows: list[int]) -> tuple[str, str]:
        """Clear a merged area, which may hide stale values, and return its text and problem."""
        text = self._text(area.top, area.left)
        problem = self._problems.get(area.top, {}).get(area.left, "")
        for row in rows:
            values = self._rows[row]
            for column in range(area.left, min(area.right + 1, len(values))):
                values[column] = ""
                self._problems.get(row, {}).pop(column, None)
        return text, problem


class Worksheet(Struct, frozen=True):
    name: str
    is_hidden: bool
    # Given a number of rows, it may stop once it has that many.
    read: Callable[[int], Grid]


def password_error(name: str) -> InvalidRequest:
    return InvalidRequest(f"{name} is locked with a password", "save a copy without one")
