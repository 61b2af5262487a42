"""The JSON schema that `--schema` stands for: given whole, in a file, or as a list of fields."""

import os
import re
from pathlib import Path
from typing import Any

from msgspec import DecodeError, Raw, json

from fireside.cli.inputs.files import read_text, utf8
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


def read_schema(given: str, folder: Path = Path()) -> str:
    """The schema's JSON source. A file's path starts from `folder`."""
    if not given.strip() or given.lstrip().startswith("{"):
        return _checked(given, "--schema")
    file = folder / os.path.expanduser(given)  # noqa: PTH111 (Path's raises for ~nobody)
    # A name such as person.json is a file's even if it is missing, and then the error says so.
    if os.path.isfile(file) or FILE_NAME.fullmatch(given.partition(":")[0]):  # noqa: PTH113
        return _checked(read_text(file), given)
    return json.encode(_from_fields(utf8(given, "--schema"))).decode()


def _checked(source: str, name: str) -> str:
    try:
        keys = json.decode(source, type=dict[str, Raw])
    except (DecodeError, RecursionError, UnicodeError) as error:
        raise InvalidRequest(f"{name} is not a JSON object: {error}", EXAMPLE) from None
    # An example of the answer, or a schema inside an API's wrapper, is a schema that says nothing.
    if keys and keys.keys().isdisjoint(
        ["type", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"]
    ):
        raise InvalidRequest(f'{name} has no "type" at its top, so other JSON fits it too', EXAMPLE)
    return source


def _from_fields(text: str) -> dict[str, Any]:
    """An object with each field of "name, age int", in that order. `age: int` works too."""
    fields: dict[str, Any] = {}
    for written in filter(None, map(str.strip, re.split(r"[,\n]", text))):
        parts = re.fullmatch(r"([\w-]+)(?:[\s:]+(.*))?", written)
        if not parts or not (kind := _type(parts[2] or "str")):
            raise InvalidRequest(
                f"--schema has {written[:60]!r}, which is not a name and a type", SHORT_EXAMPLE
            )
        if re.fullmatch(r"[\w-]+ +(number|text)", written, re.I):
            raise InvalidRequest(
                f"--schema has {written!r}, which may be one name, or a name and a type",
                f"write {'_'.join(written.split())} or {parts[1]}: {parts[2]}",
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


def _type(text: str) -> dict[str, Any] | None:
    if items := re.fullmatch(r"list(?:\[([^\[\]]+)\])?", text, re.I):
        kind = _type(items[1] or "str")
        return kind and {"type": "array", "items": kind}
    if "|" in text:
        return _union([choice.strip() for choice in text.split("|")])
    return {"type": TYPES[text.lower()]} if text.lower() in TYPES else None


def _union(choices: list[str]) -> dict[str, Any] | None:
    """Words to choose from, or types as in `int|null`. Quotes and brackets are refused."""
    words = [choice.lower() for choice in choices]
    if not all(words) or any(re.search(r"""^["'(]|[\[\]]""", word) for word in words):
        return None
    if sorted(words) == ["false", "true"]:
        return {"type": "boolean"}
    types = TYPES | {"null": "null", "none": "null"}
    if all(word in types for word in words) and not {"text", "number"}.issuperset(words):
        return {"type": list(dict.fromkeys(types[word] for word in words))}
    return {"enum": choices}
