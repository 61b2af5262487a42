"""Reads arguments that are written as JSON, or nearly so, and streams them out as JSON."""

import json
import re
from collections.abc import Callable

from fireside.templates.parsing.scanner import Reading, Scanner, exact

Sink = Callable[[str], object]
GEMMA_QUOTE = '<|"|>'
CONSTANTS = {"True": "true", "False": "false", "None": "null"}

_MARKS = exact(GEMMA_QUOTE, *"\"'{}[]():=,<")
_JSON_MARKS = exact(*"\"'{}[]:,<")
_STRING_MARKS = {GEMMA_QUOTE: exact(GEMMA_QUOTE), '"': exact("\\", '"'), "'": exact("\\", "'")}
_NUMBER_OR_CONSTANT = re.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
_HEX = "0123456789abcdefABCDEF"
# What follows the backslash, in the escapes of the two halves of a surrogate pair.
_CODE = ["u", _HEX, _HEX, _HEX, _HEX]
_HIGH, _LOW = re.compile("ud[89ab]", re.IGNORECASE), re.compile("ud[c-f]", re.IGNORECASE)
# The escapes by number that only Python has. `\1` is left out, since it is meant for a regex.
_PYTHON_CODES = [["x", _HEX, _HEX], ["0", *["01234567"] * 2], ["U", *"000", *[_HEX] * 5]]


def read_json(scanner: Scanner, emit: Sink) -> Reading[str]:
    """Pass valid JSON on as it is written, and mend the slips that leave its meaning plain.

    Returns the brackets that were still open when a tag came, or the text ended after a value.
    """
    if (yield from scanner.peek()) == '"':
        # Some models put the object in a string, as they have seen it in API logs.
        scanner.at += 1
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
        emit(inner.text[inner.at :])
        return ""
    return (yield from read_literal(scanner, emit, as_json=True))


def read_literal(scanner: Scanner, emit: Sink, as_json: bool = False) -> Reading[str]:
    """Translate `{key:<|"|>text<|"|>}` or `(key='text')`, a token at a time.

    `as_json` keeps the model's spacing. Returns what `read_json` does.
    """
    closers: list[str] = []
    bare: list[str] = []
    comma = ""
    after_value = False
    space = "" if as_json else " "
    while found := (yield from scanner.until(_JSON_MARKS if as_json else _MARKS, bare.append)):
        mark, text = found.text, "".join(bare)
        bare.clear()
        word = text.strip()
        # A comma is written only once another item follows, since JSON allows no trailing comma.
        if word or mark not in "}])<":
            emit(comma)
        comma = f",{space}" if mark == "," else ""
        spelled = word and (quote(word) if mark in ":=" else _constant(word))
        emit(text.replace(word, spelled, 1) if as_json else spelled)
        if mark == "<":
            scanner.at -= 1
            return "".join(reversed(closers))
        after_value = mark in "}])"
        if mark in _STRING_MARKS:
            after_value = yield from _read_string(scanner, mark, emit, as_json)
        elif mark in ":=":
            emit(f":{space}")
        elif mark in "{[(":
            brackets = "{}" if mark == "{" or (mark == "(" and not closers) else "[]"
            emit(brackets[0])
            closers.append(brackets[1])
        elif mark != ",":
            closer = closers.pop() if closers else "}"
            emit(closer if mark == ")" else mark)
            if not closers:
                return ""
    rest = comma + "".join(bare)
    emit(rest)
    return "".join(reversed(closers)) if after_value and not rest.strip() else ""


def _read_string(scanner: Scanner, mark: str, emit: Sink, as_json: bool) -> Reading[bool]:
    """Tells whether the string was closed. Raw line breaks in it are escaped."""
    emit('"')
    while found := (yield from scanner.until(_STRING_MARKS[mark], escaping(emit))):
        if found.text == mark:
            emit('"')
            return True
        emit((yield from _read_escape(scanner, as_json)))
    return False


def _read_escape(scanner: Scanner, as_json: bool) -> Reading[str]:
    """What a backslash starts. One that starts no escape, as in a regex or a path, is itself."""
    char = yield from scanner.peek()
    if char and char in "\"\\/bfnrt'":
        scanner.at += 1
        return char if char == "'" else "\\" + char
    for classes in [] if as_json else _PYTHON_CODES:
        if code := (yield from _take(scanner, classes)):
            return quote(whole_characters(f"\\{code}".encode().decode("unicode_escape")))[1:-1]
    code = yield from _take(scanner, _CODE)
    if _HIGH.match(code):
        low = yield from _take(scanner, ["\\", "u", "dD", "cdefCDEF", _HEX, _HEX])
        return f"\\{code}{low}" if low else "\ufffd"
    return "\ufffd" if _LOW.match(code) else "\\" + (code or "\\")


def _take(scanner: Scanner, classes: list[str]) -> Reading[str]:
    """Take one character of each class in turn, or else nothing."""
    taken = ""
    for allowed in classes:
        char = yield from scanner.peek()
        if not char or char not in allowed:
            scanner.put_back(taken)
            return ""
        taken += char
        scanner.at += 1
    return taken


def _constant(word: str) -> str:
    word = CONSTANTS.get(word, word)
    return word if _NUMBER_OR_CONSTANT.fullmatch(word) else quote(word)


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaping(emit: Sink) -> Sink:
    return lambda text: emit(quote(text)[1:-1])


def whole_characters(text: str) -> str:
    """The text with U+FFFD for each half of a surrogate pair, which UTF-8 cannot hold."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
