"""The input of `batch` and `embed`: a row a line, in plain text or as JSON Lines."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from msgspec import DecodeError, Struct, json

from fireside.cli.output import MAX_CHARACTERS, not_text, reading
from fireside.runtime.errors import InvalidRequest

# An object, or an array of them, whose lines must not be taken for prompts.
JSON_START = re.compile(r'\[?\s*{\s*"|[\[{]$')


class Row(Struct):
    """A plain line has one field, named by the caller. A bad line has a problem and no fields."""

    # The row's own, or its place from 1. Blank lines do not count.
    id: Any
    fields: dict[str, Any] = {}
    problem: str = ""


def read_rows(path: Path | None, keys: tuple[str, ...]) -> Iterator[Row]:
    """The rows of a file, or of stdin for None or `-`. A JSON row has one of `keys`."""
    if path == Path("-"):
        path = None
    if path is None and os.isatty(0):
        raise InvalidRequest("there is no input", f"name a file, or pipe in one {keys[0]} a line")
    name = path or "stdin"
    only_json = path is not None and path.suffix.lower() in (".jsonl", ".ndjson")
    number = 0
    # One bad byte must spoil its own row alone.
    with (
        reading(name),
        open(path or 0, encoding="utf-8", errors="surrogateescape", closefd=bool(path)) as file,
    ):
        for number, line in enumerate(_lines(file), 1):
            if number == 1:
                if "\0" in line:
                    raise not_text(name)
                only_json |= JSON_START.match(line) is not None
            yield _row(number, line, keys, only_json)
    if number == 0:
        raise InvalidRequest(f"{name} is empty", f"give one {keys[0]} a line")


def _lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_CHARACTERS + 1):
        rest = line
        while len(rest) > MAX_CHARACTERS and not rest.endswith("\n"):
            rest = file.readline(MAX_CHARACTERS + 1)
        # Files that were joined with `cat` have a byte-order mark further down too.
        if len(line) > MAX_CHARACTERS or (line := line.removeprefix("\ufeff").strip()):
            yield line


def _row(number: int, line: str, keys: tuple[str, ...], only_json: bool) -> Row:
    if len(line) > MAX_CHARACTERS:
        return Row(number, problem=f"the line has more than {MAX_CHARACTERS:,} characters")
    if "\0" in line:
        return Row(number, problem="the line is binary")
    try:
        fields = json.decode(line.encode(), type=dict[str, Any])
    except UnicodeEncodeError:
        return Row(number, problem="the line is not UTF-8 text")
    except (DecodeError, RecursionError) as error:
        if only_json and (line == "{" or line.startswith("[")):
            advice = "`jq -c '.[]'` for an array, or `jq -c .` for indented objects"
            return Row(number, problem=f"a row must be one object on one line; use {advice}")
        if only_json:
            return Row(number, problem=f"the line is not a whole JSON object: {error}")
        return Row(number, {keys[0]: line})
    fields = {key.lower(): value for key, value in fields.items()}
    row_id = fields.get("id", number)
    if sum(fields.get(key) is not None for key in keys) != 1:
        wanted = " or ".join(f'"{key}"' for key in keys)
        return Row(row_id, problem=f"a JSON row needs exactly one of {wanted}")
    return Row(row_id, fields)
