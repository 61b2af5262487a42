"""A batch's results as lines of JSON or rows of CSV: writing them, and reading them back."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from json import loads
from pathlib import Path
from typing import Any, BinaryIO, Literal

from msgspec import DecodeError, json

from fireside.cli.batch.questions import QUESTION_KEYS
from fireside.cli.inputs.header import make_unique
from fireside.cli.inputs.pattern import cell_text
from fireside.cli.inputs.row import Row
from fireside.cli.inputs.rows import Rows
from fireside.cli.terminal.output import to_json
from fireside.templates.prompt import Grammar

RESULT_KEYS = ("answer", "parsed", "thinking", "thinking_cut", "finish_reason", "usage", "error")
TRUNCATED_ERROR = "the reply was cut short"
# A cell with any separator is quoted: a spreadsheet that splits at another could find a formula.
QUOTED_CHARACTERS = ",;\t\r\n"
FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")
# Text that starts like a formula, but has no function, reference or operator.
HARMLESS = re.compile(
    r"""
      [-+]+ (\ [-+]+)*
    | [-+] [$€£¥]? \.? \d [\d.,\s]* ([eE][-+]?\d+)? [%$€£¥°]? ((?<=[\s°]) [^\W\d_]+)?  # an amount
    | \+ (?=([^\d]*\d){7}) [\d(] [\d\s()./-]* ((x|ext\.?\ ?) \d+)?  # a telephone number
    | @ \w [^(|=+*&^<>\[\\]*  # a mention
    """,
    re.VERBOSE,
)

# A row's answer or error, under `RESULT_KEYS` and, with choices, "probability".
Outcome = dict[str, Any]
RowStatus = Literal["complete", "truncated", "failed"]


def row_status(outcome: Outcome) -> RowStatus:
    if "error" in outcome:
        return "failed"
    return "truncated" if outcome.get("finish_reason") == "length" else "complete"


class JsonResults:
    """A line of JSON for each row: its id and its own keys, then its outcome."""

    header = b""
    # Tells the user how to find the rows whose replies were cut short.
    truncated_hint = '"finish_reason":"length"'
    START = b'{"id":'

    def __init__(self, grammar: Grammar | None) -> None:
        self._reserved = (*RESULT_KEYS, *_answer_keys(grammar))

    def encode(self, row: Row, outcome: Outcome) -> bytes:
        return to_json(row.result_fields(QUESTION_KEYS, self._reserved) | outcome).encode() + b"\n"

    def read_stored(self, file: BinaryIO) -> Iterator[dict[str, Any] | None]:
        """Yield each result, or None for a malformed one. A half-written last one is skipped."""
        for line in file:
            if not line.endswith(b"\n") and self.START.startswith(line[: len(self.START)]):
                return
            content = None
            with suppress(ValueError, RecursionError):
                content = loads(line)
            yield content if isinstance(content, dict) else None

    def check_stored(self, content: Any, row: Row, lenient: bool) -> RowStatus | None:
        """Return the stored result's status, or None if it is not this row's.

        With `lenient`, a result may lack keys of its row, as those of version 0.1 do.
        """
        row_fields = row.result_fields(QUESTION_KEYS, self._reserved)
        # Version 0.1 repeated only the id and the question, and of a bad row only the id.
        question = [key for key in QUESTION_KEYS if key in row_fields]
        required = ["id"] if "error" in content else ["id", "answer", *(question or row_fields)]
        has_other_keys = set(content).difference(self._reserved) != set(row_fields)
        if has_other_keys and not lenient and "error" not in content:
            return None
        if all(key in content for key in required) and all(
            content[key] in _stored_forms(value)
            for key, value in row_fields.items()
            if key in content
        ):
            return row_status(content)
        return None


class TableResults:
    """The user's columns, then the answer or its fields, a choice's `probability`, and `error`."""

    truncated_hint = 'see their "error"'

    def __init__(self, rows: Rows, grammar: Grammar | None, tabs: bool) -> None:
        # The input's semicolons and byte-order mark are kept, so the same spreadsheet opens both.
        separator = ";" if rows.separator == ";" else ","
        self._separator = "\t" if tabs else separator
        self._columns = rows.columns
        self._fields = _schema_fields(grammar)
        self._keys = _answer_keys(grammar)
        names = [
            *rows.columns,
            *make_unique([*(self._fields or self._keys), "error"], rows.columns),
        ]
        self._num_columns = len(names)
        bom = codecs.BOM_UTF8 if rows.needs_bom else b""
        self.header = bom + self._line(names)

    def encode(self, row: Row, outcome: Outcome) -> bytes:
        parsed = outcome.get("parsed")
        fields = parsed if isinstance(parsed, dict) else {}
        answer = [fields.get(name) for name in self._fields] or map(outcome.get, self._keys)
        if self._separator == ";":
            # Spreadsheets use semicolons where the comma is decimal, and read 1.125 as 1,125 there.
            answer = [_with_decimal_comma(value) for value in answer]
        error = outcome.get("error", TRUNCATED_ERROR if row_status(outcome) == "truncated" else "")
        return self._line([*self._cells(row), *answer, error])

    def read_stored(self, file: BinaryIO) -> Iterator[list[str] | None]:
        csv.field_size_limit(2**31 - 1)
        unfinished = False

        def lines() -> Iterator[str]:
            nonlocal unfinished
            yield from (line.decode(errors="replace") for line in file if line.endswith(b"\n"))
            unfinished = True

        try:
            yield from csv.reader(lines(), delimiter=self._separator, strict=True)
        except csv.Error:
            if not unfinished:
                yield None

    def check_stored(self, content: Any, row: Row, lenient: bool) -> RowStatus | None:
        if len(content) != self._num_columns:
            return None
        for cell, value in zip(content, self._cells(row), strict=False):
            texts = map(cell_text, [value, *_stored_forms(value)])
            if cell.removeprefix("'") not in (text.removeprefix("'") for text in texts):
                return None
        if not (error := content[-1]):
            return "complete"
        return "truncated" if error == TRUNCATED_ERROR else "failed"

    def _cells(self, row: Row) -> list[Any]:
        return [row.fields.get(column) for column in self._columns]

    def _line(self, values: list[Any]) -> bytes:
        line = io.StringIO()
        # csv quotes every cell that holds a character of the line terminator.
        writer = csv.writer(line, delimiter=self._separator, lineterminator=QUOTED_CHARACTERS)
        writer.writerow(map(_escape_formula, values))
        return (line.getvalue().removesuffix(QUOTED_CHARACTERS) + "\r\n").encode()


ResultFormat = JsonResults | TableResults


def format_for(
    output: Path | None, rows: Rows, grammar: Grammar | None, resumes: bool
) -> ResultFormat:
    """Choose the format by the output's name, or when resuming by how the output begins."""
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


def _stored_forms(value: object) -> list[object]:
    """List the forms that results may hold a value in. 0.2 stripped text and rewrote numbers."""
    return [value, value.strip()] if isinstance(value, str) else [loads(to_json(value))]


def _answer_keys(grammar: Grammar | None) -> list[str]:
    return ["answer", "probability"] if grammar and grammar.kind == "choices" else ["answer"]


def _schema_fields(grammar: Grammar | None) -> list[str]:
    """List the properties of the schema, if it is that of an object with no other keys."""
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


def _escape_formula(value: object) -> str:
    """Return a cell's text, after an apostrophe if a spreadsheet would take it for a formula."""
    text = cell_text(value)
    return f"'{text}" if FORMULA.match(text) and not HARMLESS.fullmatch(text.strip()) else text
