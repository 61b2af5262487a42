"""Run `embed` or `rerank` over rows: many texts in each request, and a bad row fails alone."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from fireside.cli.inputs.pattern import RowPattern, format_columns, placeholder_names
from fireside.cli.inputs.row import Row
from fireside.cli.inputs.rows import Dialect, Rows
from fireside.runtime.core.errors import ContextOverflow, InvalidRequest

RESULT_KEYS = ("embedding", "score", "error")
MAX_CHUNK_ROWS = 64
# Rows are sent once they have this many characters, so that long ones do not pile up in memory.
MAX_CHUNK_CHARS = 500_000

Result = dict[str, Any]
# Sends one request, and returns the keys to add to each text's result.
Work = Callable[[list[str]], list[Result]]


class TextRow(Struct):
    # How the row's JSON result begins: its id, its text and its other keys.
    fields: Result
    problem: str


def process_texts(
    path: Path | None, prompt: str | None, dialect: Dialect, work: Work
) -> Iterator[Result]:
    """Yield each row's result, in order: its own keys with those from `work`, or an `error`."""
    for number, chunk in enumerate(_chunks(_read_texts(path, prompt, dialect))):
        if not number:
            # A fault of the model or the options then fails once, and is blamed on no row.
            work(["?"])
        for row, result in zip(chunk, _process_or_bisect(chunk, work), strict=True):
            yield row.fields | result


def _read_texts(path: Path | None, prompt: str | None, dialect: Dialect) -> Iterator[TextRow]:
    """Yield each row's `text`, or a table's only column, or `prompt` filled in from the row."""
    rows = Rows(path, dialect, "text", placeholder_names(prompt or ""))
    pattern = None if prompt is None else RowPattern(prompt, rows)
    column = rows.columns[0] if rows.is_table and len(rows.columns) == 1 else "text"
    hint = (
        f"say what to use, as in -p '{{{rows.columns[-1]}}}'; it has {format_columns(rows.columns)}"
    )
    if pattern and not pattern.names:
        raise InvalidRequest("-p names no column", hint)
    if not pattern and rows.is_table and not rows.has(column):
        raise InvalidRequest(f"{rows.name} has no column called text", hint)
    for row in rows:
        yield _text_row(row, pattern, column)


def _text_row(row: Row, pattern: RowPattern | None, column: str) -> TextRow:
    text, problem = row.get(column), row.problem
    if pattern and not problem:
        try:
            text = "" if pattern.is_blank_for(row) else pattern.render(row)
        except InvalidRequest as error:
            problem = error.message
    if not problem and not (isinstance(text, str) and text.strip()):
        problem = '"text" must be a string that is not empty'
    reserved = RESULT_KEYS if text == row.get("text") else ("text", *RESULT_KEYS)
    return TextRow({"id": row.id, "text": text} | row.result_fields(["text"], reserved), problem)


def _chunks(rows: Iterable[TextRow]) -> Iterator[list[TextRow]]:
    chunk: list[TextRow] = []
    num_chars = 0
    for row in rows:
        chunk.append(row)
        num_chars += len(str(row.fields))
        if len(chunk) == MAX_CHUNK_ROWS or num_chars >= MAX_CHUNK_CHARS:
            yield chunk
            chunk, num_chars = [], 0
    if chunk:
        yield chunk


def _process_or_bisect(rows: list[TextRow], work: Work) -> list[Result]:
    """Send the rows together. If that is refused, halve them until a bad one stands alone."""
    problem = next((row.problem for row in rows if row.problem), "")
    if not problem:
        try:
            return work([row.fields["text"] for row in rows])
        except ContextOverflow as error:
            problem = f"{error.message}; shorten it, or pass --truncate"
        except InvalidRequest as error:
            problem = str(error)
    if len(rows) == 1:
        return [{"error": problem}]
    half = len(rows) // 2
    return _process_or_bisect(rows[:half], work) + _process_or_bisect(rows[half:], work)
