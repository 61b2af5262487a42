"""Reads a call's arguments in the model's notation, and streams them out as JSON."""

import ast
import json
import re
from collections.abc import Callable
from typing import Any

from fireside.templates.dialects import CallForm
from fireside.templates.scanner import Exact, Found, Marker, Markers, Reading, Scanner, pattern
from fireside.templates.schema import property_schema, resolve, type_of, types_in

Sink = Callable[[str], object]
GEMMA_QUOTE = '<|"|>'


def _exact(*texts: str) -> Markers:
    return Markers(Exact(text) for text in texts)


_JSON_MARKS = _exact(*'"{}[]<')
_JSON_STRING_MARKS = _exact("\\\\", '\\"', '"')
_LITERAL_MARKS = _exact(GEMMA_QUOTE, *"\"'{}[]():=,")
_STRING_MARKS = {GEMMA_QUOTE: _exact(GEMMA_QUOTE), '"': _exact("\\", '"'), "'": _exact("\\", "'")}
_NEWLINE = _exact("\n")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_NUMBER_OR_CONSTANT = re.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")


def read_json(scanner: Scanner, emit: Sink) -> Reading[None]:
    """Pass on one JSON value as the model wrote it."""
    if (yield from scanner.peek()) == '"':
        # Some models put the object in a string, as they have seen it in API logs.
        scanner.at += 1
        pieces = ['"']
        yield from _read_json_string(scanner, pieces.append)
        emit(str(_loads("".join(pieces))).encode(errors="replace").decode())
        return
    depth = 0
    while found := (yield from scanner.until(_JSON_MARKS, emit)):
        if found.text == "<":
            # A closing tag has come before the closing brace.
            scanner.at -= 1
            return
        emit(found.text)
        if found.text == '"':
            yield from _read_json_string(scanner, emit)
        depth += (found.text in "{[") - (found.text in "}]")
        if depth <= 0:
            return


def _read_json_string(scanner: Scanner, emit: Sink) -> Reading[None]:
    while found := (yield from scanner.until(_JSON_STRING_MARKS, emit)):
        emit(found.text)
        if found.text == '"':
            return


def read_literal(scanner: Scanner, emit: Sink) -> Reading[None]:
    """Translate `{key:<|"|>text<|"|>}` or `(key='text')`, a token at a time."""
    depth = 0
    bare: list[str] = []
    comma = ""
    while found := (yield from scanner.until(_LITERAL_MARKS, bare.append)):
        mark, word = found.text, "".join(bare).strip()
        bare.clear()
        # A comma waits for what follows it, because JSON allows none at the end.
        if word or mark not in "}])":
            emit(comma)
        comma = ", " if mark == "," else ""
        if word:
            emit(_quote(word) if mark in ":=" else _constant(word))
        if mark in _STRING_MARKS:
            yield from _read_string(scanner, mark, emit)
        elif mark in ":=":
            emit(": ")
        elif mark != ",":
            depth -= mark in "}])"
            emit(mark.translate(str.maketrans("()", "[]" if depth else "{}")))
            depth += mark in "{[("
            if depth <= 0:
                return


def _read_string(scanner: Scanner, quote: str, emit: Sink) -> Reading[None]:
    emit('"')
    while found := (yield from scanner.until(_STRING_MARKS[quote], _escaping(emit))):
        if found.text == quote:
            emit('"')
            return
        char = yield from scanner.peek()
        if char and char in "\"\\/bfnrtu'":
            scanner.at += 1
            emit(char if char == "'" else "\\" + char)
        else:
            emit("\\\\")


class TagReader:
    """Reads arguments that stand each between tags, with strings unquoted."""

    def __init__(self, form: CallForm, scanner: Scanner) -> None:
        self._form = form
        self._scanner = scanner
        spellings = [argument.split("VALUE") for argument in (*form.other_arguments, form.argument)]
        self._spellings: dict[Marker, list[str]] = {pattern(s[0]): s for s in spellings}
        self._heads = Markers(self._spellings)

    def read(self, parameters: dict[str, Any], emit: Sink) -> Reading[bool]:
        """Emit all but the closing brace, and tell whether the last value was whole."""
        emit("{")
        comma = ""
        yield from self._scanner.spaces()
        while head := (yield from self._scanner.take_rest(self._heads)):
            emit(f"{comma}{_quote(head.slots['KEY'].strip())}: ")
            comma = ", "
            if not (yield from self._read_value(head, parameters, emit)):
                return False
            yield from self._scanner.spaces()
        return True

    def _read_value(self, head: Found, parameters: dict[str, Any], emit: Sink) -> Reading[bool]:
        scanner, form, key = self._scanner, self._form, head.slots["KEY"]
        before, after = self._spellings[head.marker]
        after = after.replace("KEY", key)
        ends = _exact(after.rstrip(), after.strip())
        schema = property_schema(parameters, key.strip(), parameters)
        if form.types:
            schema = {"type": "string"} if head.slots["TYPE"] == form.types[0] else {}
        if before.endswith("\n"):
            yield from scanner.take(_NEWLINE)
        if types_in(schema, parameters) == {"string"}:
            emit('"')
            end = yield from scanner.until(ends, _escaping(emit))
            emit('"' if end else "")
        else:
            pieces: list[str] = []
            end = yield from scanner.until(ends, pieces.append)
            text = "".join(pieces)
            emit(self._json(text, schema, parameters) if end else text)
        return end is not None

    def _json(self, text: str, schema: dict[str, Any], root: dict[str, Any]) -> str:
        try:
            value = _typed(text, schema, root, self._form.nested)
            # Encoding finds half a surrogate pair, which an escape can spell.
            return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
        except (ValueError, TypeError, RecursionError):
            return _quote(text)


def _typed(text: str, schema: dict[str, Any], root: dict[str, Any], nested: str) -> Any:
    """An unquoted value, which stays a string unless it reads as another type that may stand."""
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
    source = _CONSTANTS.get(text.strip(), text.strip())
    for load in (json.loads, ast.literal_eval) if source[:1] in "[{" else (json.loads,):
        try:
            return load(source)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def _constant(word: str) -> str:
    word = _CONSTANTS.get(word, word)
    return word if _NUMBER_OR_CONSTANT.fullmatch(word) else _quote(word)


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaping(emit: Sink) -> Sink:
    return lambda text: emit(_quote(text)[1:-1])
