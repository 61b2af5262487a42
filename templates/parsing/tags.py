"""Reads arguments that stand each between tags, and streams them out as JSON."""

import ast
import json
import math
import re
from functools import partial
from typing import Any

from fireside.templates.dialects import CallForm
from fireside.templates.parsing.literals import CONSTANTS, Sink, escaping, quote, whole_characters
from fireside.templates.parsing.scanner import (
    Found,
    Marker,
    Markers,
    Reading,
    Scanner,
    exact,
    pattern,
)
from fireside.templates.parsing.schema import (
    Json,
    properties,
    property_schema,
    resolve,
    type_of,
    types_in,
)

_NEWLINE = exact("\n")


class TagReader:
    """Strings are unquoted, so a value ends only at a tag. `tails` are those that end a call."""

    def __init__(self, form: CallForm, scanner: Scanner, tails: Markers, calls: Markers) -> None:
        """`calls` are the tags that start the next call."""
        self._form = form
        self._scanner = scanner
        self._tails, self._calls = tails.markers, calls.markers
        spellings = [argument.split("VALUE") for argument in (*form.other_arguments, form.argument)]
        self._spellings: dict[Marker, list[str]] = {pattern(s[0]): s for s in spellings}
        self._heads = Markers(self._spellings)
        # The keys of the present call that have not come yet.
        self._awaited: set[str] = set()

    def read(self, parameters: Json, emit: Sink) -> Reading[bool]:
        """Emit all but the closing brace, and tell whether the last value was whole."""
        emit("{")
        comma = ""
        self._awaited = set(properties(parameters))
        yield from self._scanner.spaces()
        while head := (yield from self._scanner.take_rest(self._heads)):
            key = head.slots["KEY"].strip()
            self._awaited.discard(key)
            emit(f"{comma}{quote(key)}: ")
            comma = ", "
            if not (yield from self._read_value(head, parameters, emit)):
                return False
            yield from self._scanner.spaces()
        return True

    def _read_value(self, head: Found, parameters: Json, emit: Sink) -> Reading[bool]:
        scanner, form, key = self._scanner, self._form, head.slots["KEY"]
        before, after = self._spellings[head.marker]
        after = after.replace("KEY", key)
        schema = property_schema(parameters, key.strip(), parameters)
        if form.types:
            schema = {"type": "string"} if head.slots["TYPE"] == form.types[0] else {}
        if before.endswith("\n"):
            yield from scanner.take(_NEWLINE)
        types = types_in(schema, parameters)
        if types == {"string"}:
            emit('"')
            whole = yield from self._read_text(after, escaping(emit), nests=False)
            emit('"' if whole else "")
        else:
            pieces: list[str] = []
            nests = bool(form.nested and (not types or types & {"array", "object"}))
            whole = yield from self._read_text(after, pieces.append, nests)
            text = "".join(pieces)
            emit(self._json(text, schema, parameters) if whole else text)
        return whole

    def _read_text(self, after: str, emit: Sink, nests: bool) -> Reading[bool]:
        """Pass a value's text on, and tell whether it ended.

        Models leave closing tags out. A value then ends at the tag of an argument that is still
        awaited, or at the end of the call. Any other tag is part of it.
        """
        scanner = self._scanner
        closers = exact(after.rstrip(), after.strip()).markers
        by_line = after.endswith("\n")
        markers = Markers([*closers, *self._tails, *([] if nests else self._spellings)])
        # A line break before such a tag is no part of the value, so the last one is held back.
        held = ""

        def sink(text: str) -> None:
            nonlocal held
            body = text.removesuffix("\n") if by_line else text
            emit(held + body)
            held = text[len(body) :]

        while found := (yield from scanner.until(markers, sink)):
            if found.marker in closers:
                if not nests and (yield from self._has_later_closer(closers)):
                    sink(found.text)
                    continue
                emit(held)
                return True
            if found.marker in self._tails:
                # The tail is the call's own, unless the value's closer comes before another call.
                ahead = [found.text]
                later = yield from scanner.until(Markers([*closers, *self._calls]), ahead.append)
                scanner.put_back(later.text if later else "")
                text = "".join(ahead)
                ends = later.marker not in closers if later else not scanner.cut
            else:
                text = found.text
                ends = found.slots["KEY"].strip() in self._awaited and bool(held or not by_line)
            if ends:
                scanner.put_back(text)
                return True
            sink(text)
        emit(held)
        return False

    def _has_later_closer(self, closers: list[Marker]) -> Reading[bool]:
        """Whether more text and another closer come before any other tag, as in a file of XML."""
        ahead: list[str] = []
        markers = Markers([*closers, *self._tails, *self._calls, *self._spellings])
        later = yield from self._scanner.until(markers, ahead.append)
        text = "".join(ahead)
        self._scanner.put_back(text + (later.text if later else ""))
        return bool(later and later.marker in closers and text.strip())

    def _json(self, text: str, schema: Json, root: Json) -> str:
        try:
            value = _typed(text, schema, root, self._form.nested)
            # A float would lose digits.
            if isinstance(value, float) and math.isfinite(value):
                return text.strip()
            return whole_characters(json.dumps(value, ensure_ascii=False, allow_nan=False))
        except (ValueError, TypeError, RecursionError):
            return quote(text)


def _typed(text: str, schema: Json, root: Json, nested: str) -> Any:
    """An unquoted value. It stays a string unless it parses as a type that the schema allows."""
    types = types_in(schema, root)
    if nested and (nested in text or (not text and types & {"array", "object"})):
        mark = re.escape(nested)
        items = re.findall(rf"{mark}<([^<>]+)>(.*?)(?:{mark}</\1>|\Z)", text, re.DOTALL)
        if "array" in types or (not types and {key for key, _ in items} == {"item"}):
            inner = resolve(schema.get("items"), root)
            return [_typed(item, inner, root, nested) for _, item in items]
        return {k: _typed(v, property_schema(schema, k, root), root, nested) for k, v in items}
    value = _loads(text)
    stays = isinstance(value, str) or ("string" in types and type_of(value) not in types)
    return text if stays else value


def _loads(text: str) -> Any:
    """Read JSON, or Python's spelling, which templates teach by printing `True` or a dict."""
    source = CONSTANTS.get(text.strip(), text.strip())
    as_json = partial(json.loads, strict=False)
    for load in (as_json, ast.literal_eval) if source[:1] in "[{" else (as_json,):
        try:
            return load(source)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text
