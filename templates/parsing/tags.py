"""Parses tool arguments that are written as XML-like tags, and streams them out as JSON."""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

from fireside.templates.dialects import ToolCallFormat
from fireside.templates.parsing.literals import (
    PYTHON_CONSTANTS,
    Sink,
    escaping_sink,
    quote,
    replace_lone_surrogates,
)
from fireside.templates.parsing.scanner import (
    Marker,
    MarkerMatch,
    MarkerSet,
    Resumable,
    Scanner,
    exact,
    pattern,
)
from fireside.templates.parsing.schema import (
    Json,
    allowed_types,
    json_type,
    properties,
    property_schema,
    resolve,
)

_NEWLINE = exact("\n")


class TagArgumentParser:
    """Parses one call's tagged arguments. Strings are unquoted, so a value ends only at a tag."""

    def __init__(
        self, fmt: ToolCallFormat, scanner: Scanner, tails: MarkerSet, next_heads: MarkerSet
    ) -> None:
        """`tails` are the tags that end a call, and `next_heads` those that start the next one."""
        self._format = fmt
        self._scanner = scanner
        self._tails, self._next_heads = tails.markers, next_heads.markers
        variants = [argument.split("VALUE") for argument in (*fmt.alt_arguments, fmt.argument)]
        self._variants: dict[Marker, list[str]] = {pattern(s[0]): s for s in variants}
        # The parameters that have not appeared yet.
        self._missing_keys: set[str] = set()

    def read(self, parameters: Json, emit: Sink) -> Resumable[bool]:
        """Emit all but the closing brace, and return whether the last value was complete."""
        emit("{")
        comma = ""
        self._missing_keys = set(properties(parameters))
        heads = MarkerSet(self._variants)
        while head := (yield from self._scanner.take_or_drop_partial(heads)):
            key = head.slots["KEY"].strip()
            self._missing_keys.discard(key)
            emit(f"{comma}{quote(key)}: ")
            comma = ", "
            if not (yield from self._read_value(head, parameters, emit)):
                return False
            yield from self._scanner.take_whitespace()
        return True

    def _read_value(self, head: MarkerMatch, parameters: Json, emit: Sink) -> Resumable[bool]:
        scanner, fmt, key = self._scanner, self._format, head.slots["KEY"]
        before, after = self._variants[head.marker]
        after = after.replace("KEY", key)
        schema = property_schema(parameters, key.strip(), parameters)
        if fmt.type_names:
            schema = {"type": "string"} if head.slots["TYPE"] == fmt.type_names[0] else {}
        if before.endswith("\n"):
            yield from scanner.take(_NEWLINE)
        types = allowed_types(schema, parameters)
        if types == {"string"}:
            emit('"')
            complete = yield from self._read_text(after, escaping_sink(emit), has_nested_tags=False)
            emit('"' if complete else "")
        else:
            pieces: list[str] = []
            has_nested_tags = bool(fmt.nested_prefix and (not types or types & {"array", "object"}))
            complete = yield from self._read_text(after, pieces.append, has_nested_tags)
            text = "".join(pieces)
            emit(self._to_json(text, schema, parameters) if complete else text)
        return complete

    def _read_text(self, after: str, emit: Sink, has_nested_tags: bool) -> Resumable[bool]:
        """Stream a value's text, and return whether the value ended.

        Models leave closing tags out. A value then ends at the tag of a parameter that has not
        appeared yet, or at the end of the call. Any other tag is part of the value.
        """
        scanner = self._scanner
        closers = exact(after.rstrip(), after.strip()).markers
        ends_line = after.endswith("\n")
        markers = MarkerSet([*closers, *self._tails, *([] if has_nested_tags else self._variants)])
        # A line break before such a tag is not part of the value, so the last one is buffered.
        pending_newline = ""

        def sink(text: str) -> None:
            nonlocal pending_newline
            body = text.removesuffix("\n") if ends_line else text
            emit(pending_newline + body)
            pending_newline = text[len(body) :]

        while found := (yield from scanner.read_until(markers, sink)):
            if found.marker in closers:
                if not has_nested_tags and (yield from self._has_later_closer(closers)):
                    sink(found.text)
                    continue
                emit(pending_newline)
                return True
            if found.marker in self._tails:
                # This tail ends the call, unless the value's closing tag comes before another call.
                ahead = [found.text]
                closer_or_call = MarkerSet([*closers, *self._next_heads])
                later = yield from scanner.read_until(closer_or_call, ahead.append)
                scanner.put_back(later.text if later else "")
                text = "".join(ahead)
                ends = later.marker not in closers if later else not scanner.truncated
            else:
                text = found.text
                is_well_placed = bool(pending_newline) or not ends_line
                ends = is_well_placed and found.slots["KEY"].strip() in self._missing_keys
            if ends:
                scanner.put_back(text)
                return True
            sink(text)
        emit(pending_newline)
        return False

    def _has_later_closer(self, closers: list[Marker]) -> Resumable[bool]:
        """Whether more text and another closer come before any other tag, as in a file of XML."""
        ahead: list[str] = []
        markers = MarkerSet([*closers, *self._tails, *self._next_heads, *self._variants])
        later = yield from self._scanner.read_until(markers, ahead.append)
        text = "".join(ahead)
        self._scanner.put_back(text + (later.text if later else ""))
        return bool(later and later.marker in closers and text.strip())

    def _to_json(self, text: str, schema: Json, root: Json) -> str:
        try:
            value = _parse_value(text, schema, root, self._format.nested_prefix)
            # Keep the model's own digits, since a float would round them.
            if isinstance(value, float) and math.isfinite(value):
                return text.strip()
            return replace_lone_surrogates(json.dumps(value, ensure_ascii=False, allow_nan=False))
        except (ValueError, TypeError, RecursionError):
            return quote(text)


def _parse_value(text: str, schema: Json, root: Json, nested_prefix: str) -> Any:
    """Parse an unquoted value. It stays a string unless it is of a type that the schema allows."""
    types = allowed_types(schema, root)
    if nested_prefix and (nested_prefix in text or (not text and types & {"array", "object"})):
        prefix = re.escape(nested_prefix)
        items = re.findall(rf"{prefix}<([^<>]+)>(.*?)(?:{prefix}</\1>|\Z)", text, re.DOTALL)
        if "array" in types or (not types and {key for key, _ in items} == {"item"}):
            inner = resolve(schema.get("items"), root)
            return [_parse_value(item, inner, root, nested_prefix) for _, item in items]
        return {
            k: _parse_value(v, property_schema(schema, k, root), root, nested_prefix)
            for k, v in items
        }
    value = _loads(text)
    is_string = isinstance(value, str) or ("string" in types and json_type(value) not in types)
    return text if is_string else value


def _loads(text: str) -> Any:
    """Parse JSON or a Python literal. Templates teach the latter by printing `True` or a dict."""
    source = PYTHON_CONSTANTS.get(text.strip(), text.strip())
    with suppress(ValueError, RecursionError):
        return json.loads(source, strict=False)
    if source.startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(source)
    return text
