"""Which row of a table is its header, and the names of its columns.

Only a plain title is skipped. The row below it is the header if something shows that it is no
record, and otherwise the table is refused.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Literal

from msgspec import Struct

from fireside.cli.inputs.row import folded
from fireside.runtime.core.errors import InvalidRequest

# How many filled rows may stand above the header.
MAX_ABOVE = 30
NUMBER = re.compile(r"[-+(]?[$€£¥]?\d[\d.,]*(e[-+]?\d+)?\s?[%$€£¥)]?")
COMMENT = "# "
YEAR = re.compile(r"(19|20)\d\d")
CODE = re.compile(r"\S{1,64}(@|://)\S+|(?=.*\d\d)([\w#:/.+-]+|[\d\W]+)")
CONSTANTS = {"true", "false", "null", "nan", "na", "n/a", "#n/a", "none", "unknown", "-", "?"}
# `Order no.` is no sentence.
SENTENCE_END = re.compile(r"\s\w{4,}[.!]$|[。！]$")
# In a table of nothing but words, only its words tell `Name,City` from `Ada,London`.
USUAL_NAME = re.compile(
    r"[aq]|(?i:(\w+[ _])?(\w*name|id|title|date|type|code)|label|category|status|e-?mail|url"
    r"|city|country|text|content|body|description|summary|review|comments?|feedback|notes?|message"
    r"|subject|question|answer|prompt|input|output|word|sentence|product|item|customer|author"
    r"|col(umn)?[ _]?\d):?"
)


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
    top = sample[: MAX_ABOVE + 1]
    if (named := named_in(top, names)) and _stands_first(sample, at := sample.index(named)):
        # A name that is merged down a header of two rows stands in both. So may one that is
        # also a label in the title, as in `Description,All open tickets`.
        for later, row in enumerate(top[at + 1 :], at + 1):
            is_apart = later == at + 1 or row.after_blank or len(row.filled) > len(named.filled)
            has_names = count_named(row, names) == count_named(named, names)
            if is_apart and has_names and row.values != named.values:
                raise _either(file, named, row)
        return named
    # If every row may be a title, the table has one column, or sentences that commas have split.
    candidates = [row for row in top if not _may_be_title(row)]
    at = top.index([*candidates, *(row for row in top if len(row.filled) > 1), top[0]][0])
    for later in range(at + 1, len(top)):
        if _is_second_header(sample, at, later):
            raise _either(file, sample[at], sample[later])
    # Under the header of a single column, a row with a note beside it is no second header.
    is_list = at > 1 and len(top[0].filled) == 1 and _has_usual_name(top[0])
    if _is_header(sample, at) and (not is_list or sample[at].after_blank):
        return sample[at]
    if at:
        raise _either(file, sample[0], sample[at])
    raise InvalidRequest(
        f"{file} may have no header, since {sample[0]} may as well be a record",
        "pass --header-row 1 if it is the header, or --header-row 0 to name the columns A, B, C",
    )


def _stands_first(sample: list[Cells], at: int) -> bool:
    """Whether all above this row is set off by a blank row, is narrower, or is a comment."""
    row = sample[at]
    is_titled = row.after_blank or all(
        len(above.filled) < len(row.filled)
        or (_may_be_title(above) and len(row.filled) > 1)
        or above.cell(0).startswith(COMMENT)
        for above in sample[:at]
    )
    return at == 0 or (is_titled and not _is_record(sample, at))


def _may_be_title(row: Cells) -> bool:
    """One cell, a remark such as `Made by:,Ada`, or a sentence that its commas have split."""
    cells = [row.cell(column) for column in sorted(row.filled)]
    # pandas leaves the column of row numbers without a name.
    if not cells or (row.filled == {1} and len(row.values) == 2):
        return False
    is_remark = len(cells) == 2 and cells[0].endswith(":") and not cells[1].endswith(":")
    is_sentence = row.is_spaced and len(cells) <= 3
    return len(cells) == 1 or is_remark or is_sentence or cells[0].startswith(COMMENT)


def _is_second_header(sample: list[Cells], at: int, later: int) -> bool:
    """Whether the row at `at` may be a part of the title, above this one."""
    row = sample[later]
    is_wider = len(row.filled - {0}) > len(sample[at].filled - {0})
    return (row.after_blank or is_wider) and _is_header(sample, later)


def _is_header(sample: list[Cells], at: int) -> bool:
    """Whether it holds a usual name, or stands above a column that is mostly numbers or codes."""
    rows_below = len(sample) - at - 1
    heads_values = any(
        2 * len(below) > rows_below and {"text", _kind(cell)}.isdisjoint(map(_kind, below))
        for cell, below in _columns(sample, at)
    )
    return not _is_record(sample, at) and (heads_values or _has_usual_name(sample[at]))


def _has_usual_name(row: Cells) -> bool:
    return any(USUAL_NAME.fullmatch(row.cell(column)) for column in row.filled)


def _is_record(sample: list[Cells], at: int) -> bool:
    """Whether it holds a number, a sentence, or a value like those below it."""
    for cell, below in _columns(sample, at):
        kind = _kind(cell)
        is_alike = cell in below or (kind != "text" and kind in map(_kind, below))
        if kind == "number" or is_alike or SENTENCE_END.search(cell):
            return True
    return False


def _columns(sample: list[Cells], at: int) -> Iterator[tuple[str, list[str]]]:
    """Each filled cell of a row, with those below it. Files that were joined repeat a header."""
    row = sample[at]
    below = [other for other in sample[at + 1 :] if other.values != row.values]
    for column in row.filled:
        yield row.cell(column), [cell for other in below if (cell := other.cell(column))]


def _kind(cell: str) -> Literal["year", "number", "code", "text"]:
    """Years head the columns of many tables. A code is a date, a reference or an address."""
    if YEAR.fullmatch(cell):
        return "year"
    if NUMBER.fullmatch(cell.lower()) or cell.lower() in CONSTANTS:
        return "number"
    return "code" if CODE.fullmatch(cell) else "text"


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
