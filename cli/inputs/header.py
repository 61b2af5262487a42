"""Which row of a table is its header, and the names of its columns.

The header is the first row that names the table's columns. Only a title may stand above it, and
it must not look like a record. Anything else is refused.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Literal

from msgspec import Struct

from fireside.cli.inputs.row import folded
from fireside.runtime.core.errors import InvalidRequest

# How many filled rows may stand above the header.
MAX_ABOVE = 30
NUMBER = re.compile(r"[-+(]?[$€£¥]?\d[\d.,]*(e[-+]?\d+)?\s?[%$€£¥)]?")
YEAR = re.compile(r"(19|20)\d\d")
CONSTANTS = {"true", "false", "null", "nan", "n/a", "#n/a"}

# A code is a date, a time, a reference number or an address.
Kind = Literal["name", "number", "year", "code", "phrase", "question"]


class Cells(Struct):
    """A row of a table."""

    # Its line in the file, or its row in the sheet, from 1.
    line: int
    values: list[str]
    problem: str = ""
    # In text, a quoted cell may go on over several lines.
    line_count: int = 1
    after_blank: bool = False

    @property
    def filled(self) -> set[int]:
        return {column for column, value in enumerate(self.values) if value.strip()}

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each separator, as it follows the commas of a sentence."""
        return len(self.values) > 1 and all(value.startswith(" ") for value in self.values[1:])

    def cell(self, column: int) -> str:
        return self.values[column].strip() if column < len(self.values) else ""

    def __str__(self) -> str:
        text = ", ".join(filter(None, map(str.strip, self.values)))
        return f"row {self.line:,} ({text[:50] + '…' * (len(text) > 50)!r})"


def named_in(sample: list[Cells], names: Collection[str]) -> Cells | None:
    """The row at the top that holds the most of these names, if any holds one."""

    def rank(row: Cells) -> tuple[int, bool]:
        # A title may be the name of a column too.
        return count_named(row, names), len(row.filled) > 1 and not row.is_spaced

    best = max(sample[: MAX_ABOVE + 1], key=rank, default=None)
    return best if best and count_named(best, names) else None


def count_named(row: Cells, names: Collection[str]) -> int:
    return len({*map(folded, names)}.intersection(map(folded, row.values))) if names else 0


def find_header(sample: list[Cells], names: Collection[str], file: str) -> Cells:
    """The header among a table's first filled rows. `names` are columns that the user expects."""
    at = _first_full(sample)
    named = named_in(sample, names)
    if named and named.line <= sample[at].line and _is_below_title(sample, sample.index(named)):
        return named
    if later := _after_block(sample, at, named):
        if sample[later] is not named and not _follows_labels(sample, later):
            raise _either(file, sample[at], sample[later])
        at = later
    elif at and not _ends_title(sample, at):
        raise _either(file, sample[at - 1], sample[at])
    header = sample[at]
    if _is_record(sample, at):
        raise InvalidRequest(
            f"{file} seems to have no header, since {header} looks like a record",
            "pass --header-row 0 to name the columns A, B, C, or --header-row N for the header",
        )
    return header


def _first_full(sample: list[Cells]) -> int:
    """The first row that fills the columns that most records fill."""
    records = [row.filled for row in sample if len(row.filled) > 1] or [sample[-1].filled]
    counts = Counter(column for filled in records for column in filled)
    used = {column for column, rows in counts.items() if 2 * rows >= len(records)}
    for at, row in enumerate(sample[: MAX_ABOVE + 1]):
        # pandas and R leave the column of row labels without a name.
        lacks_index = not row.cell(0) and len(row.filled) > 0 and row.filled >= used - {0}
        if row.filled >= used or lacks_index:
            return at
    return 0


def _is_below_title(sample: list[Cells], at: int) -> bool:
    """Whether no row above this one holds as much as it does."""
    return all(len(row.filled) < max(len(sample[at].filled), 2) for row in sample[:at])


def _is_set_off(sample: list[Cells], at: int) -> bool:
    """Whether a blank row marks this one out. In some files, one stands above every record."""
    is_double_spaced = all(row.after_blank for row in sample[at:]) and at + 1 < len(sample)
    return sample[at].after_blank and (not is_double_spaced or _heads_data(sample, at))


def _ends_title(sample: list[Cells], at: int) -> bool:
    """Whether the row above this one is a title, and not a header with unnamed columns."""
    above, row = sample[at - 1 : at + 1]
    is_short = len(above.values) < len(row.values)
    if _is_set_off(sample, at) or (is_short and above.cell(0).startswith("#")):
        return True
    # One column of sentences, split at their commas.
    if row.is_spaced:
        return False
    if len(above.filled) > 1:
        return _heads_data(sample, at) and (is_short or 2 * len(above.filled) <= len(row.filled))
    is_phrase = len(row.filled) > 2 and len("".join(above.values).split()) > 1
    return is_short or is_phrase or _heads_data(sample, at)


def _after_block(sample: list[Cells], at: int, named: Cells | None) -> int | None:
    """A row that may be the header, if all above it is a title block as wide as the table."""
    if sample[at] is named:
        return None
    for later in range(at + 1, min(MAX_ABOVE + 1, len(sample) - 1)):
        if _is_set_off(sample, later) and not _is_record(sample, later):
            is_marked = sample[later] is named or _heads_data(sample, later)
            if is_marked or later == at + 1 or _follows_labels(sample, later):
                return later
    return None


def _follows_labels(sample: list[Cells], at: int) -> bool:
    """Whether the rows above have one cell each or start like `Made by:`, and are no header."""
    firsts = (row.cell(min(row.filled)) for row in sample[:at] if len(row.filled) > 1)
    is_block = all(first.endswith(":") for first in firsts) and len(sample[at].filled) > 1
    return is_block and (at > 1 or _heads_data(sample, at))


def _is_record(sample: list[Cells], at: int) -> bool:
    """Whether this row holds what no header does, or what its columns hold further down."""
    row = sample[at]
    # Files that were joined repeat their header.
    below = [other for other in sample[at + 1 :] if other.values != row.values]
    for column in row.filled:
        cell, under = row.cell(column), {other.cell(column) for other in below}
        kind = _kind(cell)
        if kind == "number" or cell in under or _is_sentence(cell):
            return True
        # "Reason for return" may well head phrases, if another cell is plainly a name.
        is_telling = kind != "name" and not (kind == "phrase" and _heads_data(sample, at))
        if is_telling and kind in map(_kind, under):
            return True
    return False


def _heads_data(sample: list[Cells], at: int) -> bool:
    """Whether this row has words above a column that holds only numbers or codes."""
    data: set[Kind] = {"number", "year", "code"}
    for column in sample[at].filled:
        if _kind(sample[at].cell(column)) not in data:
            under = {_kind(cell) for row in sample[at + 1 :] if (cell := row.cell(column))}
            if under and under <= data:
                return True
    return False


def _kind(cell: str) -> Kind:
    if YEAR.fullmatch(cell):
        return "year"
    if NUMBER.fullmatch(cell.lower()) or cell.lower() in CONSTANTS:
        return "number"
    words = cell.split()
    has_letters = any(map(str.isalpha, cell))
    if re.search(r"\w@\w|://|\d\d", cell) and (len(words) == 1 or not has_letters):
        return "code"
    if cell.endswith(("?", "？")):
        return "question"
    # Chinese and Japanese have no spaces, and take three bytes a character.
    return "phrase" if len(words) > 2 or len(cell.encode(errors="ignore")) > 40 else "name"


def _is_sentence(cell: str) -> bool:
    """Whether it ends as a sentence does, and not as `Order no.` does."""
    words = cell.split()
    is_long = len(words) > 2 or (len(words) == 2 and len(words[1]) > 4)
    return cell.endswith(("!", "！", "。")) or (is_long and cell.endswith("."))


def _either(file: str, first: Cells, second: Cells) -> InvalidRequest:
    return InvalidRequest(
        f"{file} may have its header in {first} or in {second}",
        "say which with --header-row N (0 for none), or read each line as text with --format lines",
    )


def distinct(names: Iterable[str], beside: Iterable[str] = ()) -> list[str]:
    """The names, with `_2`, `_3` after a repeat, or after one of `beside` in any letter case."""
    reserved = set(map(folded, beside))
    taken: dict[str, None] = {}
    repeats: Counter[str] = Counter()
    for name in names:
        free = name
        while free in taken or folded(free) in reserved:
            repeats[name] += 1
            free = f"{name}_{repeats[name] + 1}"
        taken[free] = None
    return list(taken)
