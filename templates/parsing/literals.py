"""Parses tool arguments in JSON or in a similar literal syntax, and streams them out as JSON."""

import json
import re
from collections.abc import Callable
from functools import cache

from fireside.templates.parsing.scanner import (
    ExactMarker,
    MarkerSet,
    PatternMarker,
    Resumable,
    Scanner,
    exact,
)

Sink = Callable[[str], object]
GEMMA_QUOTE = '<|"|>'
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}

_LITERAL_DELIMITERS = exact(GEMMA_QUOTE, *"\"'{}[]():=,<")
_JSON_DELIMITERS = exact(*"\"'{}[]:,<")
_NUMBER_OR_CONSTANT = re.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", re.ASCII)

_HEX = "[0-9a-fA-F]"
_HIGH_SURROGATE = [r"\\", "u", "[dD]", "[89abAB]", _HEX, _HEX]
_LOW_SURROGATE = [r"\\", "u", "[dD]", "[c-fC-F]", _HEX, _HEX]
_JSON_ESCAPES = [
    PatternMarker(r"\\", r'["\\/bfnrt]'),
    PatternMarker(*_HIGH_SURROGATE, *_LOW_SURROGATE),
    PatternMarker(r"\\", "u", "(?![dD][89a-fA-F])", *[_HEX] * 4),
]
# Escapes that JSON lacks or that UTF-8 cannot encode. They are decoded, and then escaped again.
_INVALID_ESCAPES = [PatternMarker(r"\\", "'"), PatternMarker(r"\\", "u", *[_HEX] * 4)]
# Numeric escapes that only Python has. `\1` is left out, since models mean it for a regex.
_PYTHON_ESCAPES = [
    PatternMarker(r"\\", "x", _HEX, _HEX),
    PatternMarker(r"\\", "0", "[0-7]", "[0-7]"),
    PatternMarker(r"\\", "U", *"000", *[_HEX] * 5),
]


def read_json(scanner: Scanner, emit: Sink) -> Resumable[str]:
    """Stream valid JSON through unchanged, and repair mistakes whose meaning is unambiguous.

    Returns the closing brackets that are missing, if a tag came or the text ended after a value.
    """
    if (yield from scanner.peek()) == '"':
        # Some models put the object in a string, as they have seen it in API logs.
        scanner.pos += 1
        pieces: list[str] = []
        if not (yield from _read_string(scanner, '"', pieces.append, as_json=True)):
            emit("".join(pieces))
            return ""
        # A call with no arguments may have "" for them.
        text = json.loads("".join(pieces)).strip() or "{}"
        inner = Scanner()
        inner.add(text)
        inner.ended = True
        if text.startswith("{"):
            yield from read_literal(inner, emit, as_json=True)
        emit(inner.text[inner.pos :])
        return ""
    return (yield from read_literal(scanner, emit, as_json=True))


def read_literal(scanner: Scanner, emit: Sink, as_json: bool = False) -> Resumable[str]:
    """Translate `{key:<|"|>text<|"|>}` or `(key='text')` to JSON as it streams.

    `as_json` keeps the model's whitespace. Returns the missing brackets, as `read_json` does.
    """
    closers: list[str] = []
    unquoted: list[str] = []
    comma = ""
    after_value = False
    space = "" if as_json else " "
    while found := (
        yield from scanner.read_until(
            _JSON_DELIMITERS if as_json else _LITERAL_DELIMITERS, unquoted.append
        )
    ):
        delimiter, text = found.text, "".join(unquoted)
        unquoted.clear()
        word = text.strip()
        # A comma is written only once another item follows, since JSON allows no trailing comma.
        if word or delimiter not in "}])<":
            emit(comma)
        comma = f",{space}" if delimiter == "," else ""
        json_word = word and (quote(word) if delimiter in ":=" else _json_scalar(word))
        emit(text.replace(word, json_word, 1) if as_json else json_word)
        if delimiter == "<":
            scanner.pos -= 1
            return "".join(reversed(closers))
        after_value = delimiter in "}])"
        if delimiter in (GEMMA_QUOTE, '"', "'"):
            after_value = yield from _read_string(scanner, delimiter, emit, as_json)
        elif delimiter in ":=":
            emit(f":{space}")
        elif delimiter in "{[(":
            brackets = "{}" if delimiter == "{" or (delimiter == "(" and not closers) else "[]"
            emit(brackets[0])
            closers.append(brackets[1])
        elif delimiter != ",":
            closer = closers.pop() if closers else "}"
            emit(closer if delimiter == ")" else delimiter)
            if not closers:
                return ""
    rest = comma + "".join(unquoted)
    emit(rest)
    return "".join(reversed(closers)) if after_value and not rest.strip() else ""


def _read_string(scanner: Scanner, delimiter: str, emit: Sink, as_json: bool) -> Resumable[bool]:
    """Stream a string as JSON, and return whether it was closed.

    Raw line breaks are escaped, and so is a backslash that starts no escape, as in a path.
    """
    markers, emit_text = _string_markers(delimiter, as_json), escaping_sink(emit)
    emit('"')
    while found := (yield from scanner.read_until(markers, emit_text)):
        if found.text == delimiter:
            emit('"')
            return True
        if found.marker in _JSON_ESCAPES:
            emit(found.text)
        else:
            emit_text(replace_lone_surrogates(found.text.encode().decode("unicode_escape")))
    return False


@cache
def _string_markers(delimiter: str, as_json: bool) -> MarkerSet:
    """A string's closing quote, and the escapes that may come before it."""
    escapes = _JSON_ESCAPES + _INVALID_ESCAPES + ([] if as_json else _PYTHON_ESCAPES)
    return MarkerSet([ExactMarker(delimiter), *([] if delimiter == GEMMA_QUOTE else escapes)])


def _json_scalar(word: str) -> str:
    word = PYTHON_CONSTANTS.get(word, word)
    return word if _NUMBER_OR_CONSTANT.fullmatch(word) else quote(word)


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaping_sink(emit: Sink) -> Sink:
    """Wrap a sink so that its text is escaped for the inside of a JSON string."""
    return lambda text: emit(quote(text)[1:-1])


def replace_lone_surrogates(text: str) -> str:
    """Replace each unpaired surrogate, which UTF-8 cannot encode, with U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
