"""Read rows from plain lines, JSON Lines and JSON arrays."""

import mmap
import re
from collections.abc import Iterator
from json import JSONDecodeError, JSONDecoder
from typing import Any, NoReturn

from msgspec import DecodeError, Raw, json

from fireside.cli.inputs.row import Row, find_problem
from fireside.cli.inputs.source import Source
from fireside.runtime.core.encoding import MAX_CHARACTERS
from fireside.runtime.core.errors import InvalidRequest

# Rows are encoded again in the results, which must stay under Python's recursion limit.
MAX_DEPTH = 100
CHUNK_CHARACTERS = 2**16
# This decoder checks only the syntax, so it converts no number, however long.
SYNTAX_CHECKER = JSONDecoder(parse_int=len, parse_float=len, strict=False)


def line_rows(source: Source, key: str, allow_text: bool, allow_objects: bool) -> Iterator[Row]:
    """Yield a row for each line: `allow_text` text under `key`, JSON `allow_objects`, or both."""
    lines = (line if len(line) > MAX_CHARACTERS else line.rstrip("\n") for line in source.lines())
    for number, line in enumerate(filter(str.strip, lines), 1):
        if problem := find_problem(line, "the line"):
            yield Row(number, problem=problem)
        elif allow_text and not (allow_objects and _is_object(line)):
            yield Row(number, {key: line})
        else:
            yield _object_row(number, line, "the line")


def array_rows(source: Source, key: str) -> Iterator[Row]:
    """Yield an array's items, or objects that follow each other. A string goes under `key`."""
    for number, raw in enumerate(_split_items(source), 1):
        item = str(raw, "utf-8", "surrogatepass")
        if problem := find_problem(item, "the item"):
            yield Row(number, problem=problem)
        else:
            text = f'{{"{key}":{item}}}' if item.startswith('"') else item
            yield _object_row(number, text, "the item")


def _split_items(source: Source) -> list[Raw]:
    """Split a JSON document into its items, which are unparsed views of a memory-mapped copy."""
    from tempfile import TemporaryFile

    with source.text() as file, TemporaryFile() as copy:
        # msgspec reads only UTF-8. Bytes that did not decode pass through, to fail their own row.
        while chunk := file.read(CHUNK_CHARACTERS):
            chunk = chunk if copy.tell() else chunk.removeprefix("\ufeff")
            copy.write(chunk.encode(errors="surrogatepass"))
        if not copy.tell():
            return []
        copy.flush()
        data = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
    try:
        if re.match(rb"\s*\[", data):
            return json.decode(data, type=list[Raw])
        return json.Decoder(Raw).decode_lines(data)
    except RecursionError:
        raise InvalidRequest(f"{source.name} has over {MAX_DEPTH} levels of nesting") from None
    except DecodeError as error:
        raise _syntax_error(error, data, source.name) from None


def _syntax_error(error: DecodeError, data: mmap.mmap, name: str) -> InvalidRequest:
    """Restate msgspec's error with a line number in place of its byte offset."""
    reason, _, offset_text = str(error).removeprefix("JSON is malformed: ").partition(" (byte ")
    offset = int(offset_text.rstrip(")") or len(data))
    line = 1 + sum(1 for _ in re.compile(b"\n").finditer(data, 0, offset))
    excerpt = data[offset : offset + 20].partition(b"\n")[0].decode(errors="replace")
    place = f"line {line:,}, {excerpt!r}" if excerpt else f"line {line:,}"
    return InvalidRequest(
        f"{name} is not valid JSON at {place}: {reason.lower()}",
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
        reason = (
            f"{error.msg} (character {error.pos + 1})"
            if isinstance(error, JSONDecodeError)
            else error
        )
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
