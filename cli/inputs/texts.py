"""Take one text from each row, for the commands that embed or rank texts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from fireside.cli.inputs.pattern import RowPattern, format_columns, placeholder_names
from fireside.cli.inputs.row import Row
from fireside.cli.inputs.rows import Dialect, Rows
from fireside.runtime.core.errors import InvalidRequest

RESULT_KEYS = ("embedding", "score", "error")


class TextRow(Struct):
    # How the row's JSON result begins: its id, its text and its other keys.
    result_fields: dict[str, Any]
    text: str = ""
    problem: str = ""


def read_texts(path: Path | None, prompt: str | None, dialect: Dialect) -> Iterator[TextRow]:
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
    heading = {"id": row.id, "text": text} | row.result_fields(["text"], reserved)
    return TextRow(heading, "" if problem else text, problem)
