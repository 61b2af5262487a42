"""A sheet's text by row and column, at the cost of the cells that hold something."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec import Struct

from fireside.runtime.core.errors import InvalidRequest

# The size of a sheet in Excel. LibreOffice can have sixteen times the rows.
MAX_COLUMNS, MAX_ROWS = 2**14, 2**24
UNCALCULATED = (
    "is a formula with no stored value",
    "open the workbook in a spreadsheet program, recalculate it and save it",
)
GRAPHIC = "[An image or a chart, which is not shown]"


class SheetRow(Struct, array_like=True):
    # From 1, as the sheet numbers it.
    number: int
    # Up to the last cell that holds something.
    values: list[str]
    # Why one of its cells cannot be read.
    problem: str = ""


class Area(NamedTuple):
    """A range of cells. Rows count from 1 and columns from 0, and both ends are included."""

    top: int
    left: int
    bottom: int
    right: int


class Grid:
    def __init__(self) -> None:
        self._rows: dict[int, list[str]] = {}
        # By row, and then by column.
        self._problems: dict[int, dict[int, str]] = {}
        self.merged: list[Area] = []
        # What the sheet has beside its cells: comments, text boxes, charts and images.
        self.extras: list[str] = []

    @property
    def height(self) -> int:
        """How many rows hold something."""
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

    def put_unreadable(self, row: int, column: int, text: str, why: tuple[str, str]) -> None:
        """Add a cell that spoils its row. `why` is a cause and a next step."""
        self.put(row, column, text)
        problem = f"cell {letters(column)}{row} {'; '.join(why)}"
        self._problems.setdefault(row, {})[column] = problem

    def rows(self) -> Iterator[SheetRow]:
        """The rows that hold something, in order."""
        if self.merged:
            self._spread_merged()
        for number in sorted(self._rows):
            values = self._rows[number]
            while values and not values[-1]:
                values.pop()
            if values:
                problems = self._problems.get(number, {})
                yield SheetRow(number, values, next(iter(problems.values()), ""))

    def _spread_merged(self) -> None:
        """Give a merged cell's value to each record and column that it spans.

        It makes no record of a row that holds nothing else. It reaches only columns that have a
        cell further up, so that a title across a table does not come to look like its header.
        """
        numbers = sorted(self._rows)
        areas = [
            (area, numbers[bisect_left(numbers, area.top) : bisect_right(numbers, area.bottom)])
            for area in self.merged
        ]
        self.merged = []
        lifted = [(area, rows, *self._lift(area, rows)) for area, rows in areas]
        occupied = {number for number in numbers if any(self._rows[number])}
        for area, _, text, _ in lifted:
            self.put(area.top, area.left, text)
        first_rows = {
            column: number
            for number in reversed(numbers)
            for column, text in enumerate(self._rows[number])
            if text
        }
        used = sorted(first_rows)
        for area, rows, text, problem in lifted:
            spanned = used[bisect_right(used, area.left) : bisect_right(used, area.right)]
            columns = [area.left, *(at for at in spanned if first_rows[at] < area.top)]
            cells = [(row, column) for row in rows if row in occupied for column in columns]
            for row, column in [(area.top, area.left), *cells]:
                self.put(row, column, text)
                if problem:
                    self._problems.setdefault(row, {})[column] = problem

    def _lift(self, area: Area, rows: list[int]) -> tuple[str, str]:
        """Empty a merged area, which may hide old values, and return its text and problem."""
        text = "".join(self._rows.get(area.top, [])[area.left : area.left + 1])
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


def letters(column: int) -> str:
    """A column's name in a spreadsheet: A for 0, AA for 26."""
    return (letters(column // 26 - 1) if column >= 26 else "") + chr(ord("A") + column % 26)


def locked(name: str) -> InvalidRequest:
    return InvalidRequest(f"{name} is locked with a password", "save a copy without one")


def not_a_workbook(name: str) -> InvalidRequest:
    return InvalidRequest(
        f"{name} is not an xlsx, xls or ods workbook",
        "save its table as .xlsx or .csv, or say what it is with --format",
    )
