"""A row of a table, from a sheet or from a CSV file."""

from msgspec import Struct

# The size of a sheet in Excel. LibreOffice can have sixteen times the rows.
MAX_COLUMNS, MAX_ROWS = 2**14, 2**24


class Cells(Struct, array_like=True, omit_defaults=True):
    # Its line in the file, or its row in the sheet, from 1.
    line: int
    values: list[str]
    # Why it cannot be read.
    problem: str = ""
    # In CSV, a quoted cell may go on over several lines.
    line_count: int = 1
    after_blank: bool = False

    @property
    def filled(self) -> set[int]:
        """The indexes of the columns that are not blank."""
        return {column for column, value in enumerate(self.values) if value.strip()}

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each separator, as it follows the commas of a sentence."""
        return len(self.values) > 1 and all(value.startswith(" ") for value in self.values[1:])

    def cell(self, column: int) -> str:
        return self.values[column].strip() if column < len(self.values) else ""

    def __str__(self) -> str:
        text = ", ".join(filter(None, map(str.strip, self.values)))
        excerpt = f"{text[:50]}…" if len(text) > 50 else text
        return f"row {self.line:,} ({excerpt!r})"


def column_letters(column: int) -> str:
    """Name a column as a spreadsheet does: A for 0, AA for 26."""
    return (column_letters(column // 26 - 1) if column >= 26 else "") + chr(ord("A") + column % 26)
