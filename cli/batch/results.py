"""A batch's results as lines of JSON or rows of CSV: writing them, and reading them back."""

import codecs
import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO, Literal, Protocol

from msgspec import DecodeError, Struct, json

from fireside.cli.batch.questions import KEYS
from fireside.cli.inputs.header import distinct
from fireside.cli.inputs.pattern import cell_text
from fireside.cli.inputs.row import Row, folded
from fireside.cli.inputs.rows import Rows
from fireside.cli.terminal.output import to_json, warn
from fireside.templates.prompt import Grammar

RESULT_KEYS = ("answer", "parsed", "thinking", "thinking_cut", "finish_reason", "usage", "error")
CUT = "the reply was cut short"
FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
NUMBER = re.compile(r"[-+]?\d[\d.,]*([eE][-+]?\d+)?%?")

# What came of a row, under `RESULT_KEYS` and, with choices, "probability".
Outcome = dict[str, Any]
Verdict = Literal["whole", "cut", "failed"]


def verdict(outcome: Outcome) -> Verdict:
    if "error" in outcome:
        return "failed"
    return "cut" if outcome.get("finish_reason") == "length" else "whole"


class Written(Struct):
    """A result in a file: where it ends, and what it holds, or None if that is not a result."""

    end: int
    content: Any


class ResultFormat(Protocol):
    header: bytes
    # Where a user sees which rows were cut short.
    where_cut: str

    def encode(self, row: Row, outcome: Outcome) -> bytes: ...

    def stored(self, file: BinaryIO) -> Iterator[Written]:
        """The results after the header, without a last one that was being written."""

    def judge(self, content: Any, row: Row) -> Verdict | None:
        """How the stored result went, or None if it is not this row's."""


class JsonResults:
    header = b""
    where_cut = '"finish_reason":"length"'
    START = b'{"id":'

    def __init__(self, grammar: Grammar | None) -> None:
        self._reserved = (*RESULT_KEYS, *_answer_keys(grammar))

    def encode(self, row: Row, outcome: Outcome) -> bytes:
        return to_json(row.heading(KEYS, self._reserved) | outcome).encode() + b"\n"

    def stored(self, file: BinaryIO) -> Iterator[Written]:
        for line in file:
            if not line.endswith(b"\n") and self.START.startswith(line[: len(self.START)]):
                return
            content = None
            with suppress(DecodeError, RecursionError, UnicodeError):
                content = json.decode(line, type=Outcome)
            yield Written(file.tell(), content)

    def judge(self, content: Any, row: Row) -> Verdict | None:
        heading = row.heading(KEYS, self._reserved)
        # Version 0.1 repeated only the id and the question, and of a bad row only the id.
        question = [key for key in KEYS if key in heading]
        needed = ["id"] if "error" in content else ["id", *(question or heading)]
        if all(key in content for key in needed) and all(
            content.get(key, value) == value for key, value in heading.items()
        ):
            return verdict(content)
        return None


class TableResults:
    """The user's columns, then the answer or its fields, a choice's `probability`, and `error`."""

    where_cut = 'see their "error"'

    def __init__(self, rows: Rows, grammar: Grammar | None, tabs: bool) -> None:
        # The file is saved as the input was, so that the same spreadsheet opens it.
        self._separator = "\t" if tabs else ";" if rows.separator == ";" else ","
        self._columns, self._known = rows.columns, set(map(folded, rows.columns))
        self._fields = _fields_of(grammar)
        self._keys = _answer_keys(grammar)
        names = distinct([*rows.columns, *(self._fields or self._keys), "error"])
        self._width = len(names)
        self.header = codecs.BOM_UTF8 * rows.wants_mark + self._line(names)

    def encode(self, row: Row, outcome: Outcome) -> bytes:
        if new := [key for key in row.fields if folded(key) not in self._known]:
            self._known.update(map(folded, new))
            warn(f"{', '.join(new)} came too late to be a column; name a file in place of a pipe")
        parsed = outcome.get("parsed")
        fields = parsed if isinstance(parsed, dict) else {}
        answer = [fields.get(name) for name in self._fields] or map(outcome.get, self._keys)
        error = outcome.get("error", CUT if verdict(outcome) == "cut" else "")
        return self._line([*map(row.get, self._columns), *answer, error])

    def stored(self, file: BinaryIO) -> Iterator[Written]:
        csv.field_size_limit(2**31 - 1)
        unfinished = False

        def lines() -> Iterator[str]:
            nonlocal unfinished
            yield from (line.decode(errors="replace") for line in file if line.endswith(b"\n"))
            unfinished = True

        try:
            for cells in csv.reader(lines(), delimiter=self._separator, strict=True):
                yield Written(file.tell(), cells)
        except csv.Error:
            if not unfinished:
                yield Written(file.tell(), None)

    def judge(self, content: Any, row: Row) -> Verdict | None:
        own = [_inert(row.get(column)) for column in self._columns]
        if len(content) != self._width or content[: len(own)] != own:
            return None
        return "cut" if content[-1] == CUT else "failed" if content[-1] else "whole"

    def _line(self, values: list[Any]) -> bytes:
        return (self._separator.join(_quoted(_inert(value)) for value in values) + "\r\n").encode()


def _answer_keys(grammar: Grammar | None) -> list[str]:
    return ["answer", "probability"] if grammar and grammar.kind == "choices" else ["answer"]


def _fields_of(grammar: Grammar | None) -> list[str]:
    """The keys of an answer that must be an object with these keys alone."""
    if grammar is None or grammar.kind != "schema":
        return []
    with suppress(DecodeError, RecursionError):
        schema = json.decode(grammar.source, type=dict[str, Any])
        is_closed = not (schema.get("additionalProperties") or schema.get("patternProperties"))
        if schema.get("type") == "object" and is_closed:
            return list(fields) if isinstance(fields := schema.get("properties"), dict) else []
    return []


def _inert(value: object) -> str:
    """A cell's text, after an apostrophe if a spreadsheet would take it for a formula."""
    text = cell_text(value)
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text


def _quoted(text: str) -> str:
    # Any separator is quoted, since a spreadsheet that splits at another could find a formula.
    return '"' + text.replace('"', '""') + '"' if re.search('[",;\t\r\n]', text) else text
