"""Lets a JSON schema's grammar continue from an assistant prefill, which the client wrote."""

import json
import re

from fireside.templates.parsing.schema import Json, resolve

# Any text before the value is a lead-in, such as "Here it is:" or a code fence.
_JSON_START = re.compile(r'^\s*["\[]|\{', re.MULTILINE)
# A string, which may be cut short, or one character outside strings.
_LEXEME = re.compile(r'"(?:[^"\\]|\\.?)*+"?|.', re.DOTALL)


def align_with_prefill(schema: Json, prefill: str) -> tuple[Json, str]:
    """Return the schema reordered to fit the prefill, and the prefill's JSON respaced to fit it.

    A grammar accepts one spacing and one order of properties, but a prefill may use any.
    """
    start = _JSON_START.search(prefill)
    lexemes = _LEXEME.findall(prefill, start.start()) if start else []
    words = [lexeme for lexeme in lexemes if not lexeme.isspace()]
    json_prefix = "".join(f"{word} " if word in ",:" else word for word in words)
    if lexemes and lexemes[-1] in ",:":
        json_prefix = json_prefix[:-1]
    depth, keys = 0, []
    for before, word in zip(["", *words], words, strict=False):
        if word in "{[":
            depth += 1
        elif word in "}]":
            depth -= 1
        if depth == 1 and before in ("{", ",") and word.startswith('"'):
            keys.append(word)
    root = resolve(schema, schema)
    if not keys or not isinstance(properties := root.get("properties"), dict):
        return schema, json_prefix

    def rank(name: str) -> int:
        quoted = json.dumps(name, ensure_ascii=False)
        return next((n for n, key in enumerate(keys) if quoted.startswith(key)), len(keys))

    reordered = {name: properties[name] for name in sorted(properties, key=rank)}
    return root | {"properties": reordered}, json_prefix
