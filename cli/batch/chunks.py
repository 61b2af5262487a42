"""Send many texts in each request to embed or rerank, and isolate the ones that fail."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fireside.cli.inputs.texts import TextRow
from fireside.runtime.core.errors import ContextOverflow, InvalidRequest

MAX_CHUNK_ROWS = 64
# Rows are sent once they have this many characters, so that long ones do not pile up in memory.
MAX_CHUNK_CHARS = 500_000

Result = dict[str, Any]
# Sends one request, and returns the keys to add to each text's result.
Work = Callable[[list[str]], list[Result]]


def process_in_chunks(rows: Iterable[TextRow], work: Work) -> Iterator[list[Result]]:
    """Yield each chunk's results: every row with the keys from `work`, or with an `error`."""
    for number, chunk in enumerate(_chunks(rows)):
        if not number:
            # A fault of the model or the options then fails once, and is blamed on no row.
            work(["?"])
        results = _process_or_bisect(chunk, work)
        yield [row.result_fields | result for row, result in zip(chunk, results, strict=True)]


def _chunks(rows: Iterable[TextRow]) -> Iterator[list[TextRow]]:
    chunk: list[TextRow] = []
    num_chars = 0
    for row in rows:
        chunk.append(row)
        num_chars += len(str(row.result_fields))
        if len(chunk) == MAX_CHUNK_ROWS or num_chars >= MAX_CHUNK_CHARS:
            yield chunk
            chunk, num_chars = [], 0
    if chunk:
        yield chunk


def _process_or_bisect(rows: list[TextRow], work: Work) -> list[Result]:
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
    return _process_or_bisect(rows[:half], work) + _process_or_bisect(rows[half:], work)
