"""The grammar that `--schema` or `--choices` stands for."""

import csv
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import DecodeError, json

from fireside.cli.inputs.files import read_text, require_utf8
from fireside.cli.inputs.schema import read_schema
from fireside.runtime.core.errors import InvalidRequest
from fireside.templates.prompt import Grammar


def read_grammar(
    schema: str | dict[str, Any] | None, choices: str | list[str] | None, folder: Path
) -> Grammar | None:
    """Return the grammar of the answer, if it has one. A file's path starts from `folder`."""
    if isinstance(schema, dict):
        schema = json.encode(schema).decode()
    if schema is not None:
        return Grammar("schema", read_schema(schema, folder), greedy=True)
    if isinstance(choices, str):
        choices = read_choices(choices, folder)
    if choices is None:
        return None
    if len(choices) < 2:
        raise InvalidRequest(
            "--choices needs two or more answers",
            "write --choices yes,no, or name a file that has one on each line",
        )
    return Grammar("choices", json.encode(choices).decode(), greedy=True)


def read_choices(choices: str, folder: Path) -> list[str]:
    """Read a JSON list or a list with commas, or a file, which may exceed an argument's size."""
    file = folder / os.path.expanduser(choices)  # noqa: PTH111 (Path's raises for ~nobody)
    is_file = choices and "," not in choices and os.path.exists(file)  # noqa: PTH110 (or a long name)
    if is_file and file.suffix.lower() in (".csv", ".tsv"):
        raise InvalidRequest(
            f"{choices} is a table, which may have a header and several columns",
            "give --choices a .txt file with one answer on each line",
        )
    text = read_text(file) if is_file else require_utf8(choices, "--choices")
    with suppress(DecodeError):
        return json.decode(text, type=list[str])
    if is_file:
        answers = text.split("\n")
    else:
        answers = next(csv.reader([text.replace("\n", " ")], skipinitialspace=True), [])
    return [answer.strip() for answer in answers if answer.strip()]
