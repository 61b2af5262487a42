"""A batch's results as lines of JSON or rows of CSV: writing them, and reading them back."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from json import loads
from pathlib import Path
from typing import Any, BinaryIO, Literal, Protocol

from msgspec import DecodeError, Struct, json

from fireside.cli.batch.questions import KEYS
from fireside.cli.inputs.header import distinct
from fireside.cli.inputs.pattern import cell_text
from fireside.cli.inputs.row import Row
from fireside.cli.inputs.rows import Rows
from fireside.cli.terminal.output import to_json
from fireside.templates.prompt import Grammar

RESULT_KEYS = ("answer", "parsed", "thinking", "thinking_cut", "finish_reason", "usage", "error")
CUT = "the reply was cut short"
# A cell with any separator is quoted: a spreadsheet that splits at another could find a formula.
QUOTED_CHARACTERS = ",;\t\r\n"
FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")
# Text that starts as a formula does, but has no function, reference or operator.
HARMLESS = re.compile(
    r"""
      [-+]+ (\ [-+]+)*
    | [-+] [$€£¥]? \.? \d [\d.,\s]* ([eE][-+]?\d+)? [%$€£¥°]? ((?<=[\s°]) [^\W\d_]+)?  # an amount
    | \+ (?=([^\d]*\d){7}) [\d(] [\d\s()./-]* ((x|ext\.?\ ?) \d+)?  # a telephone number
    | @ \w [^(|=+*&^<>\[\\]*  # a mention
    """,
    re.VERBOSE,
)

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

    def judge(self, content: Any, row: Row, lenient: bool) -> Verdict | None:
        """How the stored result went, or None if it is not this row's.

        With `lenient`, a result may lack keys of its row, as those of version 0.1 do.
        """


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
            with suppress(ValueError, RecursionError):
                content = loads(line)
            yield Written(file.tell(), content if isinstance(content, dict) else None)

    def judge(self, content: Any, row: Row, lenient: bool) -> Verdict | None:
        heading = row.heading(KEYS, self._reserved)
        # Version 0.1 repeated only the id and the question, and of a bad row only the id.
        question = [key for key in KEYS if key in heading]
        needed = ["id"] if "error" in content else ["id", "answer", *(question or heading)]
        has_other_keys = set(content).difference(self._reserved) != set(heading)
        if has_other_keys and not lenient and "error" not in content:
            return None
        if all(key in content for key in needed) and all(
            content[key] in _as_stored(value) for key, value in heading.items() if key in content
        ):
            return verdict(content)
        return None


class TableResults:
    """The user's columns, then the answer or its fields, a choice's `probability`, and `error`."""

    where_cut = 'see their "error"'

    def __init__(self, rows: Rows, grammar: Grammar | None, tabs: bool) -> None:
        # The file is saved as the input was, so that the same spreadsheet opens it.
        self._separator = "\t" if tabs else ";" if rows.separator == ";" else ","
        self._columns = rows.columns
        self._fields = _fields_of(grammar)
        self._keys = _answer_keys(grammar)
        names = [*rows.columns, *distinct([*(self._fields or self._keys), "error"], rows.columns)]
        self._width = len(names)
        self.header = codecs.BOM_UTF8 * rows.wants_mark + self._line(names)

    def encode(self, row: Row, outcome: Outcome) -> bytes:
        parsed = outcome.get("parsed")
        fields = parsed if isinstance(parsed, dict) else {}
        answer = [fields.get(name) for name in self._fields] or map(outcome.get, self._keys)
        if self._separator == ";":
            # Spreadsheets use semicolons where the comma is decimal, and read 1.125 as 1,125 there.
            answer = [_with_decimal_comma(value) for value in answer]
        error = outcome.get("error", CUT if verdict(outcome) == "cut" else "")
        return self._line([*self._cells(row), *answer, error])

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

    def judge(self, content: Any, row: Row, lenient: bool) -> Verdict | None:
        if len(content) != self._width:
            return None
        for cell, value in zip(content, self._cells(row), strict=False):
            texts = map(cell_text, [value, *_as_stored(value)])
            if cell.removeprefix("'") not in (text.removeprefix("'") for text in texts):
                return None
        return "cut" if content[-1] == CUT else "failed" if content[-1] else "whole"

    def _cells(self, row: Row) -> list[Any]:
        return [row.fields.get(column) for column in self._columns]

    def _line(self, values: list[Any]) -> bytes:
        line = io.StringIO()
        # csv quotes every cell that holds a character of the line terminator.
        writer = csv.writer(line, delimiter=self._separator, lineterminator=QUOTED_CHARACTERS)
        writer.writerow(map(_inert, values))
        return (line.getvalue().removesuffix(QUOTED_CHARACTERS) + "\r\n").encode()


def format_for(
    output: Path | None, rows: Rows, grammar: Grammar | None, resumes: bool
) -> ResultFormat:
    """The format that the output's name asks for, or the one in which it was begun."""
    if not output or not is_table(output):
        return JsonResults(grammar)
    tabs = output.suffix.lower() == ".tsv"
    if resumes:
        # Version 0.1 wrote JSON under any name, and 0.2 no column of probabilities.
        without_probability = TableResults(rows, None, tabs)
        with output.open("rb") as file:
            start = file.read(max(len(JsonResults.START), len(without_probability.header)))
        if start.startswith(JsonResults.START):
            return JsonResults(grammar)
        if grammar and grammar.kind == "choices" and start.startswith(without_probability.header):
            return without_probability
    return TableResults(rows, grammar, tabs)


def is_table(output: Path | None) -> bool:
    return output is not None and output.suffix.lower() in (".csv", ".tsv")


def _as_stored(value: object) -> list[object]:
    """An input's value as results may hold it. Version 0.2 stripped texts and respelled numbers."""
    return [value, value.strip()] if isinstance(value, str) else [loads(to_json(value))]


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


def _with_decimal_comma(value: object) -> object:
    return cell_text(value).replace(".", ",") if isinstance(value, float) else value


def _inert(value: object) -> str:
    """A cell's text, after an apostrophe if a spreadsheet would take it for a formula."""
    text = cell_text(value)
    return f"'{text}" if FORMULA.match(text) and not HARMLESS.fullmatch(text.strip()) else text
