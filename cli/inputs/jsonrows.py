"""Rows from plain lines, JSON Lines and JSON arrays."""

import re
from collections.abc import Iterator
from json import JSONDecodeError, JSONDecoder
from typing import Any, NoReturn, TextIO

from msgspec import Raw, json

from fireside.cli.inputs.files import MAX_CHARACTERS
from fireside.cli.inputs.row import Row, fault_in
from fireside.cli.inputs.source import Source
from fireside.runtime.core.errors import InvalidRequest

# Parts of a row are written out again, which must not reach Python's limit on recursion.
MAX_DEPTH = 100
PIECE = 2**16
SPACE = re.compile(r"[\s\ufeff]*")
# It only finds where a value ends, so no number is converted, however long.
SCANNER = JSONDecoder(parse_int=len, parse_float=len, strict=False)


def line_rows(source: Source, key: str, plain: bool, objects: bool) -> Iterator[Row]:
    """A row a line: `plain` text, which goes under `key`, or JSON `objects`, or either."""
    lines = (line if len(line) > MAX_CHARACTERS else line.rstrip("\n") for line in source.lines())
    for number, line in enumerate(filter(str.strip, lines), 1):
        if problem := fault_in(line, "the line"):
            yield Row(number, problem=problem)
        elif plain and not (objects and _is_object(line)):
            yield Row(number, {key: line})
        else:
            yield _object_row(number, line, "the line")


def array_rows(source: Source, key: str) -> Iterator[Row]:
    """The items of an array, or indented objects one after another. A string goes under `key`."""
    with source.text() as file:
        for number, item in enumerate(JsonStream(file, source.name).items(), 1):
            if problem := fault_in(item, "the item"):
                yield Row(number, problem=problem)
            else:
                text = f'{{"{key}":{item}}}' if item.startswith('"') else item
                yield _object_row(number, text, "the item")


class JsonStream:
    """Cuts a JSON document into its items without holding more than one."""

    def __init__(self, file: TextIO, name: str) -> None:
        self.file, self.name = file, name
        self.text, self.at = "", 0
        # The lines that came before `text`.
        self.lines = 0

    def items(self) -> Iterator[str]:
        in_array = self._take("[")
        while self._next() not in ("", "]"):
            yield self._value()
            if not self._take(",") and in_array and self._next() not in ("", "]"):
                raise self._invalid("a comma is missing", self.at)
        if in_array and not self._take("]"):
            raise self._invalid("the array is never closed", self.at)
        if self._next():
            raise self._invalid("there is more after the array", self.at)

    def _next(self) -> str:
        """The next character that is not a space, which is not taken."""
        while True:
            spaces = SPACE.match(self.text, self.at)
            assert spaces
            self.at = spaces.end()
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def _take(self, mark: str) -> bool:
        found = self._next() == mark
        self.at += found
        return found

    def _value(self) -> str:
        while True:
            try:
                _, end = SCANNER.raw_decode(self.text, self.at)
            except JSONDecodeError as error:
                # An item that the end of the piece cuts looks just like a broken one.
                if len(self.text) - self.at > MAX_CHARACTERS or not self._read_more():
                    raise self._invalid(error.msg.removesuffix(" at").lower(), error.pos) from None
            except RecursionError:
                raise self._invalid(f"over {MAX_DEPTH} levels of nesting", self.at) from None
            else:
                # A number may go on in the next piece, even after `1.` or `1e+`.
                if end + 2 < len(self.text) or not self._read_more():
                    start, self.at = self.at, end
                    return self.text[start:end]

    def _read_more(self) -> bool:
        # Doubling keeps the repeated scans of a long item linear.
        if more := self.file.read(max(PIECE, len(self.text) - self.at)):
            self.lines += self.text.count("\n", 0, self.at)
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def _invalid(self, why: str, at: int) -> InvalidRequest:
        line = self.lines + self.text.count("\n", 0, at) + 1
        start = self.text[at : at + 20].partition("\n")[0]
        return InvalidRequest(
            f"{self.name} is not valid JSON at line {line:,}{start and f', {start!r}'}: {why}",
            "mend it there, or pass --format lines to read each line as text",
        )


def _is_object(line: str) -> bool:
    try:
        return line.lstrip().startswith("{") and isinstance(SCANNER.decode(line), dict)
    except (ValueError, RecursionError):
        return False


def _object_row(number: int, text: str, what: str) -> Row:
    try:
        fields = DECODER.decode(text)
        if not isinstance(fields, dict):
            raise ValueError("it does not start with {")
        if _is_deeper(fields, MAX_DEPTH):
            return Row(number, problem=f"the row is nested more than {MAX_DEPTH} levels deep")
        # An escape may spell half of a character, which cannot be written out again.
        json.encode(fields)
    except UnicodeEncodeError:
        return Row(number, problem=f"{what} has a JSON escape for half of a character")
    except (ValueError, RecursionError) as error:
        why = (
            f"{error.msg} (character {error.pos + 1})"
            if isinstance(error, JSONDecodeError)
            else error
        )
        return Row(number, problem=f"{what} is not a whole JSON object: {why}")
    return Row(number, fields)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise ValueError(f"it has the key {key!r} twice")
    return fields


def _fraction(text: str) -> float | Raw:
    """The number, or its own digits where a float would be written back otherwise."""
    return float(text) if json.encode(float(text)) == text.encode() else Raw(text)


def _constant(text: str) -> NoReturn:
    raise ValueError(f"JSON has no {text}; write null")


DECODER = JSONDecoder(object_pairs_hook=_object, parse_float=_fraction, parse_constant=_constant)


def _is_deeper(value: object, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inside = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(each, levels - 1) for each in inside)
