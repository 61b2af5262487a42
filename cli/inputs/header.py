"""Find a table's header row, and name its columns.

Only an unambiguous title is skipped. The row below it is the header if there is evidence that it
is not a record. Otherwise the table is refused.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Literal

from fireside.cli.inputs.row import normalize_name
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.documents.cells import Cells

# How many filled rows may stand above the header.
MAX_TITLE_ROWS = 30
NUMBER = re.compile(r"[-+(]?[$€£¥]?\d[\d.,]*(e[-+]?\d+)?\s?[%$€£¥)]?")
COMMENT = "# "
YEAR = re.compile(r"(19|20)\d\d")
CODE = re.compile(r"\S{1,64}(@|://)\S+|(?=.*\d\d)([\w#:/.+-]+|[\d\W]+)")
LITERALS = {"true", "false", "null", "nan", "na", "n/a", "#n/a", "none", "unknown", "-", "?"}
# The last word needs four letters, so that `Order no.` does not count as a sentence.
SENTENCE_END = re.compile(r"\s\w{4,}[.!]$|[。！]$")
# In a table with no numbers, only common column names tell `Name,City` from `Ada,London`.
COMMON_COLUMN_NAME = re.compile(
    r"[aq]|(?i:(\w+[ _])?(\w*name|id|title|date|type|code)|label|category|status|e-?mail|url"
    r"|city|country|text|content|body|description|summary|review|comments?|feedback|notes?|message"
    r"|subject|question|answer|prompt|input|output|word|sentence|product|item|customer|author"
    r"|col(umn)?[ _]?\d):?"
)


def find_row_with_names(sample: list[Cells], names: Collection[str]) -> Cells | None:
    """Find the row near the top that holds the most of these names, if any holds one."""

    def rank(row: Cells) -> tuple[int, bool]:
        # A title may equal a column's name, so a row of several cells wins a tie.
        return count_names(row, names), len(row.filled) > 1 and not row.is_spaced

    best = max(sample[: MAX_TITLE_ROWS + 1], key=rank, default=None)
    return best if best and count_names(best, names) else None


def count_names(row: Cells, names: Collection[str]) -> int:
    """Count the names that occur among a row's cells."""
    return len(set(map(normalize_name, names)) & set(map(normalize_name, row.values)))


def find_header(sample: list[Cells], names: Collection[str], file: str) -> Cells:
    """Find the header among the first filled rows. The user expects the columns in `names`."""
    top = sample[: MAX_TITLE_ROWS + 1]
    named = find_row_with_names(top, names)
    if named and _has_only_title_above(sample, index := sample.index(named)):
        # The names may occur in a later row too: in a header of two rows, or where this row is
        # a label in the title, as in `Description,All open tickets`.
        for later, row in enumerate(top[index + 1 :], index + 1):
            is_apart = later == index + 1 or row.after_blank or len(row.filled) > len(named.filled)
            has_names = count_names(row, names) == count_names(named, names)
            if is_apart and has_names and row.values != named.values:
                raise _ambiguous_header_error(file, named, row)
        return named
    # If every row may be a title, the table has one column, or sentences that commas have split.
    candidates = [row for row in top if not _may_be_title(row)]
    index = top.index([*candidates, *(row for row in top if len(row.filled) > 1), top[0]][0])
    for later in range(index + 1, len(top)):
        if _is_second_header(sample, index, later):
            raise _ambiguous_header_error(file, sample[index], sample[later])
    # Under the header of a single column, a row with a note beside it is not a second header.
    is_list = index > 1 and len(top[0].filled) == 1 and _has_common_name(top[0])
    if _is_header(sample, index) and (not is_list or sample[index].after_blank):
        return sample[index]
    if index:
        raise _ambiguous_header_error(file, sample[0], sample[index])
    raise InvalidRequest(
        f"{file} may have no header, since {sample[0]} may as well be a record",
        "pass --header-row 1 if it is the header, or --header-row 0 to name the columns A, B, C",
    )


def _has_only_title_above(sample: list[Cells], index: int) -> bool:
    """Whether the rows above can be a title: set off by a blank row, narrower, or comments."""
    row = sample[index]
    is_titled = row.after_blank or all(
        len(above.filled) < len(row.filled)
        or (_may_be_title(above) and len(row.filled) > 1)
        or above.cell(0).startswith(COMMENT)
        for above in sample[:index]
    )
    return index == 0 or (is_titled and not _is_record(sample, index))


def _may_be_title(row: Cells) -> bool:
    """Whether a row is one cell, a remark such as `By:,Ada`, or a sentence split at commas."""
    cells = [row.cell(column) for column in sorted(row.filled)]
    # pandas leaves the column of row numbers without a name.
    if not cells or (row.filled == {1} and len(row.values) == 2):
        return False
    is_remark = len(cells) == 2 and cells[0].endswith(":") and not cells[1].endswith(":")
    is_sentence = row.is_spaced and len(cells) <= 3
    return len(cells) == 1 or is_remark or is_sentence or cells[0].startswith(COMMENT)


def _is_second_header(sample: list[Cells], index: int, later: int) -> bool:
    """Whether row `later` may be the real header, which makes row `index` part of a title."""
    row = sample[later]
    is_wider = len(row.filled - {0}) > len(sample[index].filled - {0})
    return (row.after_blank or is_wider) and _is_header(sample, later)


def _is_header(sample: list[Cells], index: int) -> bool:
    """Whether a row holds a common column name, or tops a column of numbers or codes."""
    rows_below = len(sample) - index - 1
    heads_values = any(
        2 * len(below) > rows_below and {"text", _classify(cell)}.isdisjoint(map(_classify, below))
        for cell, below in _columns(sample, index)
    )
    return not _is_record(sample, index) and (heads_values or _has_common_name(sample[index]))


def _has_common_name(row: Cells) -> bool:
    return any(COMMON_COLUMN_NAME.fullmatch(row.cell(column)) for column in row.filled)


def _is_record(sample: list[Cells], index: int) -> bool:
    """Whether a row holds a number, a sentence, or a value like those below it."""
    for cell, below in _columns(sample, index):
        kind = _classify(cell)
        is_alike = cell in below or (kind != "text" and kind in map(_classify, below))
        if kind == "number" or is_alike or SENTENCE_END.search(cell):
            return True
    return False


def _columns(sample: list[Cells], index: int) -> Iterator[tuple[str, list[str]]]:
    """Yield each filled cell of a row with the cells below it, skipping repeats of the row."""
    row = sample[index]
    # Files that were concatenated repeat their header.
    below = [other for other in sample[index + 1 :] if other.values != row.values]
    for column in row.filled:
        yield row.cell(column), [cell for other in below if (cell := other.cell(column))]


def _classify(cell: str) -> Literal["year", "number", "code", "text"]:
    """Classify a cell. A code is a date, an id or an address. Years often head columns."""
    if YEAR.fullmatch(cell):
        return "year"
    if NUMBER.fullmatch(cell.lower()) or cell.lower() in LITERALS:
        return "number"
    return "code" if CODE.fullmatch(cell) else "text"


def _ambiguous_header_error(file: str, first: Cells, second: Cells) -> InvalidRequest:
    return InvalidRequest(
        f"{file} may have its header in {first} or in {second}",
        "say which with --header-row N (0 for none), or read each line as text with --format lines",
    )


def make_unique(names: Iterable[str], reserved_names: Iterable[str] = ()) -> list[str]:
    """Add `_2`, `_3` to each name that repeats, or is in `reserved_names` in any letter case."""
    reserved = set(map(normalize_name, reserved_names))
    taken: dict[str, None] = {}
    repeats: Counter[str] = Counter()
    for name in names:
        candidate = name
        while candidate in taken or normalize_name(candidate) in reserved:
            repeats[name] += 1
            candidate = f"{name}_{repeats[name] + 1}"
        taken[candidate] = None
    return list(taken)
