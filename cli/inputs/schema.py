"""Parse `--schema`, which is a JSON schema, a file that holds one, or a list of fields."""

import os
import re
from pathlib import Path
from typing import Any

from msgspec import DecodeError, Raw, json

from fireside.cli.inputs.files import read_text, require_utf8
from fireside.runtime.core.errors import InvalidRequest

EXAMPLE = 'a schema looks like {"type": "object", "properties": {"name": {"type": "string"}}}'
SHORT_EXAMPLE = "write fields like 'name, age int, price float, ok bool, tags list, mood good|bad'"
TYPES = {
    "str": "string",
    "text": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
} | {name: name for name in ("string", "integer", "number", "boolean")}
FILE_NAME = re.compile(r"[^,|./]*[./][^,|]*")


def read_schema(argument: str, folder: Path = Path()) -> str:
    """Return the schema's JSON source. A relative path starts from `folder`."""
    if not argument.strip() or argument.lstrip().startswith("{"):
        return _check_source(argument, "--schema")
    file = folder / os.path.expanduser(argument)  # noqa: PTH111 (Path's raises for ~nobody)
    # A name such as person.json means a file even if it is missing, so that the error says so.
    if os.path.isfile(file) or FILE_NAME.fullmatch(argument.partition(":")[0]):  # noqa: PTH113
        return _check_source(read_text(file), argument)
    return json.encode(_parse_fields(require_utf8(argument, "--schema"))).decode()


def _check_source(source: str, name: str) -> str:
    try:
        keys = json.decode(source, type=dict[str, Raw])
    except (DecodeError, RecursionError, UnicodeError) as error:
        raise InvalidRequest(f"{name} is not a JSON object: {error}", EXAMPLE) from None
    # An example of the answer, or a schema inside an API's wrapper, would constrain nothing.
    if keys and keys.keys().isdisjoint(
        ["type", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"]
    ):
        raise InvalidRequest(f'{name} has no "type" at its top, so other JSON fits it too', EXAMPLE)
    return source


def _parse_fields(text: str) -> dict[str, Any]:
    """Build an object schema from "name, age int", in that order. `age: int` works too."""
    fields: dict[str, Any] = {}
    for field in filter(None, map(str.strip, re.split(r"[,\n]", text))):
        parts = re.fullmatch(r"([\w-]+)(?:[\s:]+(.*))?", field)
        if not parts or not (kind := _parse_type(parts[2] or "str")):
            raise InvalidRequest(
                f"--schema has {field[:60]!r}, which is not a name and a type", SHORT_EXAMPLE
            )
        if re.fullmatch(r"[\w-]+ +(number|text)", field, re.I):
            raise InvalidRequest(
                f"--schema has {field!r}, which may be one name, or a name and a type",
                f"write {'_'.join(field.split())} or {parts[1]}: {parts[2]}",
            )
        if parts[1] in fields:
            raise InvalidRequest(f"--schema has the field {parts[1]} twice", "remove one")
        fields[parts[1]] = kind
    if not fields:
        raise InvalidRequest("--schema has no fields", SHORT_EXAMPLE)
    return {
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "additionalProperties": False,
    }


def _parse_type(text: str) -> dict[str, Any] | None:
    if items := re.fullmatch(r"list(?:\[([^\[\]]+)\])?", text, re.I):
        kind = _parse_type(items[1] or "str")
        return kind and {"type": "array", "items": kind}
    if "|" in text:
        return _parse_union([choice.strip() for choice in text.split("|")])
    return {"type": TYPES[text.lower()]} if text.lower() in TYPES else None


def _parse_union(choices: list[str]) -> dict[str, Any] | None:
    """Parse an enum of words, or a union such as `int|null`. Quotes and brackets give None."""
    words = [choice.lower() for choice in choices]
    if not all(words) or any(re.search(r"""^["'(]|[\[\]]""", word) for word in words):
        return None
    if sorted(words) == ["false", "true"]:
        return {"type": "boolean"}
    types = TYPES | {"null": "null", "none": "null"}
    if all(word in types for word in words) and not {"text", "number"}.issuperset(words):
        return {"type": list(dict.fromkeys(types[word] for word in words))}
    return {"enum": choices}
