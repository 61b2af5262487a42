"""Finding a table's header under its title, and naming its columns."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import count, pairwise

from msgspec import Struct

from fireside.cli.inputs.row import folded
from fireside.cli.terminal.output import warn
from fireside.runtime.core.errors import InvalidRequest

# How many filled rows may stand above the header.
MAX_ABOVE = 30
NUMBER = re.compile(r"[-+]?[\d.,]*\d")
YEAR = re.compile(r"(19|20)\d\d")


class Cells(Struct):
    """A row of a table that is not blank."""

    # Its line in the file, or its row in the sheet, from 1.
    line: int
    values: list[str]
    problem: str = ""
    after_blank: bool = False

    @property
    def filled(self) -> set[int]:
        return {column for column, value in enumerate(self.values) if value}

    def __str__(self) -> str:
        text = ", ".join(filter(None, self.values))
        return f"row {self.line:,} ({text[:50] + '…' * (len(text) > 50)!r})"


def named_in(sample: list[Cells], names: Collection[str]) -> Cells | None:
    """The row at the top that holds the most of these names, if any holds one."""
    wanted = set(map(folded, names))

    def held(row: Cells) -> int:
        return len(wanted.intersection(map(folded, row.values)))

    best = max(sample[: MAX_ABOVE + 1], key=held, default=None)
    return best if best and held(best) else None


def find_header(sample: list[Cells], names: Collection[str], file: str) -> Cells | None:
    """The header among a table's first rows, or None if it has none.

    It is the first row that fills the columns that most rows fill. `names`, which the user
    expects of the columns, settle a doubt.
    """
    counts = Counter(column for row in sample for column in row.filled)
    used = {column for column, rows in counts.items() if 2 * rows > len(sample)}
    top = sample[: MAX_ABOVE + 1]
    # pandas and R leave the column of row numbers without a name.
    if len(used) > 2 or (len(used) == 2 and _is_numbered(sample[1:])):
        used.discard(0)
    at = next((at for at, row in enumerate(top) if _could_head(row, used)), 0)
    # A later row that holds a name is data, unless it follows a title block of the same width.
    named = named_in(sample, names)
    if named and (named.line <= top[at].line or (named.after_blank and not _holds_number(named))):
        return named
    header = top[at]
    if rival := _rival(sample, at):
        first, second = sorted([header, rival], key=lambda row: row.line)
        raise InvalidRequest(
            f"{file} may have its header in {first} or in {second}",
            "say which with --header-row N, or read each line as text with --format lines",
        )
    if len(counts) == 1 and _is_sentence("".join(header.values)):
        warn(f"{file} seems to have no header, so {header} is a row too; else pass --header-row")
        return None
    if _holds_number(header):
        raise InvalidRequest(
            f"{file} seems to have no header, since {header} holds a number",
            f"pass --header-row 0 to name the columns A, B, C, or --header-row {header.line}",
        )
    return header


def _could_head(row: Cells, used: set[int]) -> bool:
    first, *others = [value for value in row.values if value] or [""]
    # `Made by:, Ada` is a remark, and `Name:, Age:` a header.
    is_label = first.endswith(":") and not (others and all(cell.endswith(":") for cell in others))
    is_remark = is_label or first.startswith(("# ", "sep="))
    return not is_remark and row.filled >= used


def _is_numbered(rows: list[Cells]) -> bool:
    return all("".join(row.values[:1]).isdigit() for row in rows)


def _holds_number(row: Cells) -> bool:
    """Years aside, which head the columns of many tables."""
    return any(NUMBER.fullmatch(cell) and not YEAR.fullmatch(cell) for cell in row.values)


def _rival(sample: list[Cells], at: int) -> Cells | None:
    """Another row that may as well be the header."""
    header = sample[at]
    if at and not header.after_blank:
        above = sample[at - 1]
        # A header with a gap in it, or one column whose text holds commas and no quotes.
        if 2 * len(above.filled) > len(header.filled) > 2 or any(map(_is_sentence, header.values)):
            return above
    # A title block as wide as the table ends with a blank row.
    block = sample[at : at + 8]
    for (before, row), end in zip(pairwise(block), count(at + 2)):
        if row.after_blank:
            below = sample[end:]
            alone = before is header and len(header.filled) == 1
            if alone and not any(each.after_blank for each in below):
                return None if _is_sentence("".join(row.values)) else row
            return row if _heads_numbers(row, below) else None
    return None


def _heads_numbers(row: Cells, below: list[Cells]) -> bool:
    """Whether this row has no digit, though a column holds numbers all the way below it."""
    if not below or any(re.search(r"\d", cell) for cell in row.values):
        return False
    return any(
        all(NUMBER.fullmatch("".join(each.values[column : column + 1])) for each in below)
        for column in row.filled
    )


def _is_sentence(cell: str) -> bool:
    return (len(cell.split()) > 2 and not cell.endswith(")")) or cell.endswith((".", "?", "!"))


def letters(column: int) -> str:
    """A column's name in a spreadsheet: A for 0, AA for 26."""
    return (letters(column // 26 - 1) if column >= 26 else "") + chr(ord("A") + column % 26)


def distinct(names: Iterable[str]) -> list[str]:
    """The names, with `_2`, `_3` after those that repeat an earlier one."""
    taken: dict[str, str] = {}
    repeats: Counter[str] = Counter()
    for name in names:
        free = name
        while folded(free) in taken:
            repeats[folded(name)] += 1
            free = f"{name}_{repeats[folded(name)] + 1}"
        taken[folded(free)] = free
    return list(taken.values())
