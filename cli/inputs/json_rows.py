"""Read rows from plain lines, JSON Lines and JSON arrays."""

import re
from collections.abc import Iterator
from json import JSONDecodeError, JSONDecoder
from typing import Any, NoReturn, TextIO

from msgspec import Raw, json

from fireside.cli.inputs.row import Row, find_problem
from fireside.cli.inputs.source import Source
from fireside.runtime.core.encoding import MAX_CHARACTERS
from fireside.runtime.core.errors import InvalidRequest

# Rows are encoded again in the results, which must stay under Python's recursion limit.
MAX_DEPTH = 100
CHUNK_CHARACTERS = 2**16
NON_SPACE = re.compile(r"[^\s\ufeff]")
# This decoder checks only the syntax, so it converts no number, however long.
SYNTAX_CHECKER = JSONDecoder(parse_int=len, parse_float=len, strict=False)


def line_rows(source: Source, key: str, row_format: str | None) -> Iterator[Row]:
    """Yield a row for each line: its text under `key`, or an object. With no format, either."""
    lines = (line if len(line) > MAX_CHARACTERS else line.rstrip("\n") for line in source.lines())
    for number, line in enumerate(filter(str.strip, lines), 1):
        if problem := find_problem(line, "the line"):
            yield Row(number, problem=problem)
        elif row_format == "jsonl" or (row_format is None and _is_object(line)):
            yield _object_row(number, line, "the line")
        else:
            yield Row(number, {key: line})


def array_rows(source: Source, key: str) -> Iterator[Row]:
    """Yield an array's items, or objects that follow each other. A string goes under `key`."""
    with source.text() as file:
        for number, item in enumerate(ItemSplitter(file, source.name).items(), 1):
            if problem := find_problem(item, "the item"):
                yield Row(number, problem=problem)
            else:
                text = f'{{"{key}":{item}}}' if item.startswith('"') else item
                yield _object_row(number, text, "the item")


class ItemSplitter:
    """Splits a JSON document into its items' text, in a buffer that holds about one item.

    The standard decoder finds where each item ends. Streaming parsers such as ijson and msgspec
    are not used: they fail the whole file for one item's NaN or lone surrogate, or alter it.
    """

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._buffer, self._offset = "", 0
        self._num_lines_before = 0

    def items(self) -> Iterator[str]:
        is_array = self._accept("[")
        while self._peek() not in ("", "]"):
            yield self._read_item()
            if not self._accept(",") and is_array and self._peek() not in ("", "]"):
                raise self._error("a comma is missing", self._offset)
        if is_array and not self._accept("]"):
            raise self._error("the array is never closed", self._offset)
        if self._peek():
            raise self._error("there is more after the array", self._offset)

    def _peek(self) -> str:
        """Skip whitespace, and return the next character, or "" at the end of the file."""
        while not (match := NON_SPACE.search(self._buffer, self._offset)):
            self._offset = len(self._buffer)
            if not self._refill():
                return ""
        self._offset = match.start()
        return match[0]

    def _accept(self, character: str) -> bool:
        if found := self._peek() == character:
            self._offset += 1
        return found

    def _read_item(self) -> str:
        while True:
            try:
                _, end = SYNTAX_CHECKER.raw_decode(self._buffer, self._offset)
            except JSONDecodeError as error:
                # An item that the end of the buffer cuts looks just like a broken one.
                if len(self._buffer) - self._offset > MAX_CHARACTERS or not self._refill():
                    raise self._error(error.msg.removesuffix(" at").lower(), error.pos) from None
            except RecursionError:
                raise self._error(f"over {MAX_DEPTH} levels of nesting", self._offset) from None
            else:
                # A number may go on in the next chunk, even after `1.` or `1e+`.
                if end + 2 < len(self._buffer) or not self._refill():
                    start, self._offset = self._offset, end
                    return self._buffer[start:end]

    def _refill(self) -> bool:
        # Doubling keeps the repeated scans of a long item linear.
        if chunk := self._file.read(max(CHUNK_CHARACTERS, len(self._buffer) - self._offset)):
            self._num_lines_before += self._buffer.count("\n", 0, self._offset)
            self._buffer, self._offset = self._buffer[self._offset :] + chunk, 0
        return bool(chunk)

    def _error(self, reason: str, offset: int) -> InvalidRequest:
        line = self._num_lines_before + self._buffer.count("\n", 0, offset) + 1
        excerpt = self._buffer[offset : offset + 20].partition("\n")[0]
        place = f"line {line:,}, {excerpt!r}" if excerpt else f"line {line:,}"
        return InvalidRequest(
            f"{self._name} is not valid JSON at {place}: {reason}",
            "mend it there, or pass --format lines to read each line as text",
        )


def _is_object(line: str) -> bool:
    try:
        return line.lstrip().startswith("{") and isinstance(SYNTAX_CHECKER.decode(line), dict)
    except (ValueError, RecursionError):
        return False


def _object_row(number: int, text: str, subject: str) -> Row:
    try:
        fields = DECODER.decode(text)
        if not isinstance(fields, dict):
            raise ValueError("it does not start with {")
        if _is_deeper(fields, MAX_DEPTH):
            return Row(number, problem=f"the row is nested more than {MAX_DEPTH} levels deep")
        # An escape may spell a lone surrogate, which cannot be encoded again.
        json.encode(fields)
    except UnicodeEncodeError:
        return Row(number, problem=f"{subject} has a JSON escape for half of a character")
    except (ValueError, RecursionError) as error:
        reason = str(error)
        if isinstance(error, JSONDecodeError):
            reason = f"{error.msg} (character {error.pos + 1})"
        return Row(number, problem=f"{subject} is not a whole JSON object: {reason}")
    return Row(number, fields)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build an object, and refuse a key that has two different values."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise ValueError(f"it has the key {key!r} twice")
    return fields


def _parse_float(text: str) -> float | Raw:
    """Parse a float, but keep its raw digits if it would be written back differently."""
    return float(text) if json.encode(float(text)) == text.encode() else Raw(text)


def _reject_constant(text: str) -> NoReturn:
    raise ValueError(f"JSON has no {text}; write null")


DECODER = JSONDecoder(
    object_pairs_hook=_build_object, parse_float=_parse_float, parse_constant=_reject_constant
)


def _is_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inside = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(each, levels - 1) for each in inside)
