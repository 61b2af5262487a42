"""Sending many texts in one request, so that a bad one still spoils no other."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fireside.cli.inputs.texts import TextRow
from fireside.runtime.core.errors import ContextOverflow, InvalidRequest

ROWS_AT_ONCE = 64
# Rows are sent once they have this many characters, so that long ones do not pile up in memory.
CHARACTERS_AT_ONCE = 500_000

Result = dict[str, Any]
# Gives the keys to add to each text's result.
Work = Callable[[list[str]], list[Result]]


def results(rows: Iterable[TextRow], work: Work) -> Iterator[list[Result]]:
    """Each row with what `work` makes of its text, or with an `error`, a request at a time."""
    for number, chunk in enumerate(_chunks(rows)):
        if not number:
            # A fault of the model or the options then fails once, and is blamed on no row.
            work(["?"])
        yield [row.heading | found for row, found in zip(chunk, _halving(chunk, work), strict=True)]


def _chunks(rows: Iterable[TextRow]) -> Iterator[list[TextRow]]:
    chunk: list[TextRow] = []
    characters = 0
    for row in rows:
        chunk.append(row)
        characters += len(str(row.heading))
        if len(chunk) == ROWS_AT_ONCE or characters >= CHARACTERS_AT_ONCE:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def _halving(rows: list[TextRow], work: Work) -> list[Result]:
    """Send the rows together. If that is refused, halve them until a bad one stands alone."""
    if not any(row.problem for row in rows):
        try:
            return work([row.text for row in rows])
        except ContextOverflow as error:
            problem = f"{error.message}; shorten it, or pass --truncate"
        except InvalidRequest as error:
            problem = str(error)
    else:
        problem = rows[0].problem
    if len(rows) == 1:
        return [{"error": problem}]
    half = len(rows) // 2
    return _halving(rows[:half], work) + _halving(rows[half:], work)
