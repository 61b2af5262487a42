"""Which row of a table is its header, and the names of its columns.

The header is the first row that names the table's columns. Only a title may stand above it, and
it must not look like a record. Where two rows may be it, or none, the table is refused.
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
# Chinese and Japanese have no spaces, so a word is told from a sentence by its length and marks.
WORD = re.compile(r"[^\s,!?，。！？]{0,24}[^\s.!?。！？]")
# `Order no.` is no sentence.
SENTENCE_END = re.compile(r"\s\w{4,}[.!]$")
USUAL_NAMES = {
    *("id", "name", "title", "label", "category", "date", "email", "url", "text", "content"),
    *("description", "review", "comment", "feedback", "message", "question", "answer", "prompt"),
}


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
    if named and named.line <= sample[at].line:
        above = (row for row in sample if row.line < named.line)
        is_widest = all(len(row.filled) < max(len(named.filled), 2) for row in above)
        # A name that is merged down a header of two rows stands in both.
        is_upper_half = sample[at] is not named and count_named(sample[at], names)
        if is_widest and not is_upper_half:
            return named
    if later := _after_wide_title(sample, at, named):
        if sample[later] is not named and not _follows_labels(sample, later):
            raise _either(file, sample[at], sample[later])
        at = later
    elif at and not _follows_title(sample, at):
        raise _either(file, sample[0], sample[at])
    if sample[at] is not named and _may_be_record(sample, at):
        raise InvalidRequest(
            f"{file} may have no header, since {sample[at]} looks like a record",
            "pass --header-row 0 to name the columns A, B, C, or --header-row N for the header",
        )
    return sample[at]


def _first_full(sample: list[Cells]) -> int:
    """The first row that fills the columns that most records fill."""
    records = [row.filled for row in sample if len(row.filled) > 1] or [sample[-1].filled]
    counts = Counter(column for filled in records for column in filled)
    used = {column for column, rows in counts.items() if 2 * rows >= len(records)}
    for at, row in enumerate(sample[: MAX_ABOVE + 1]):
        # pandas and R leave the column of row labels without a name.
        if row.filled and row.filled | {0} >= used:
            return at
    return 0


def _follows_title(sample: list[Cells], at: int) -> bool:
    """Whether the narrower rows above are a title, and not a header with gaps or another table."""
    above, row = sample[at - 1 : at + 1]
    is_short = len(above.values) < len(row.values)
    if is_short and above.cell(0).startswith("#"):
        return True
    block = [each for each in sample[:at] if len(each.filled) > 1 and not each.is_spaced]
    if any(len(each.filled) > 2 for each in block) or (len(block) > 2 and _heads_data(block, 0)):
        return False
    if _is_set_off(sample, at):
        return True
    # One column of sentences, split at their commas.
    if row.is_spaced:
        return False
    if len(above.filled) > 1:
        return _heads_data(sample, at) and (is_short or len(row.filled) > 3)
    is_phrase = len(row.filled) > 2 and len("".join(above.values).split()) > 1
    return is_short or is_phrase or _heads_data(sample, at)


def _after_wide_title(sample: list[Cells], at: int, named: Cells | None) -> int | None:
    """A later row that may be the header, if all above it is a title as wide as the table."""
    for later in range(at + 1, min(MAX_ABOVE + 1, len(sample) - 1)):
        row, is_next = sample[later], later == at + 1
        follows_prose = is_next and sample[at].is_spaced and not row.is_spaced
        if (follows_prose or _is_set_off(sample, later)) and not _may_be_record(sample, later):
            is_marked = row is named or _heads_data(sample, later)
            if is_next or is_marked or _follows_labels(sample, later):
                return later
    return None


def _follows_labels(sample: list[Cells], at: int) -> bool:
    """Whether each row above is one cell or starts like `Made by:`, and so is plainly a title."""
    pairs = (row for row in sample[:at] if len(row.filled) > 1 and not row.is_spaced)
    is_labels = all(row.cell(min(row.filled)).endswith(":") for row in pairs)
    # `Question:,Answer` alone may be a header.
    is_prose = sample[0].is_spaced and _is_plainly_header(sample, at)
    is_title = at > 1 or is_prose or _heads_data(sample, at)
    return is_labels and is_title and len(sample[at].filled) > 1


def _is_set_off(sample: list[Cells], at: int) -> bool:
    """Whether a blank row marks this one out. In some files, one stands above every record."""
    is_double_spaced = all(row.after_blank for row in sample[at:]) and at + 1 < len(sample)
    return sample[at].after_blank and (not is_double_spaced or _heads_data(sample, at))


def _may_be_record(sample: list[Cells], at: int) -> bool:
    """False only for a row that is plainly a header, or single words that could be one."""
    row = sample[at]
    # Files that were joined repeat their header.
    below = [other for other in sample[at + 1 :] if other.values != row.values]
    for column in row.filled:
        cell, under = row.cell(column), {other.cell(column) for other in below}
        kind = _kind(cell)
        is_like_those_under = cell in under or (kind != "text" and kind in map(_kind, under))
        if kind == "number" or SENTENCE_END.search(cell) or is_like_those_under:
            return True
    cells = [row.cell(column) for column in row.filled]
    is_mixed_case = any(map(str.istitle, cells)) and any(map(str.islower, cells))
    is_words = all(map(WORD.fullmatch, cells)) and not is_mixed_case
    return not (is_words or _is_plainly_header(sample, at))


def _is_plainly_header(sample: list[Cells], at: int) -> bool:
    cells = (re.findall(r"[^\W_]+", folded(cell)) for cell in sample[at].values)
    has_usual_name = any(len(words) <= 2 and USUAL_NAMES.intersection(words) for words in cells)
    return has_usual_name or _heads_data(sample, at)


def _heads_data(rows: list[Cells], at: int) -> bool:
    """Whether this row has text above a column that holds none."""
    for column in rows[at].filled:
        if _kind(rows[at].cell(column)) == "text":
            under = {_kind(cell) for row in rows[at + 1 :] if (cell := row.cell(column))}
            if under and "text" not in under:
                return True
    return False


def _kind(cell: str) -> Literal["year", "number", "code", "text"]:
    """Years head the columns of many tables. A code is a date, a reference or an address."""
    if YEAR.fullmatch(cell):
        return "year"
    if NUMBER.fullmatch(cell.lower()) or cell.lower() in CONSTANTS:
        return "number"
    is_one_piece = len(cell.split()) == 1 or not any(map(str.isalpha, cell))
    return "code" if is_one_piece and re.search(r"\w@\w|://|\d\d", cell) else "text"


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
