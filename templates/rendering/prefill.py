"""Lets a grammar go on from the start of an answer that the client wrote."""

import json
import re

from fireside.templates.parsing.schema import Json, resolve

# Any text before the value is a lead-in, such as "Here it is:" or a code fence.
_VALUE = re.compile(r'^\s*["\[]|\{', re.MULTILINE)
# A string, which may be cut short, or one character outside strings.
_LEXEME = re.compile(r'"(?:[^"\\]|\\.?)*+"?|.', re.DOTALL)


def continued(schema: Json, prefill: str) -> tuple[Json, str]:
    """The schema, and the JSON that the prefill has begun, each as the other needs it.

    A grammar has one spacing and one order of properties, and a client need keep to neither.
    """
    start = _VALUE.search(prefill)
    lexemes = _LEXEME.findall(prefill, start.start()) if start else []
    words = [lexeme for lexeme in lexemes if not lexeme.isspace()]
    begun = "".join(f"{word} " if word in ",:" else word for word in words)
    if lexemes and lexemes[-1] in ",:":
        begun = begun[:-1]
    depth, keys = 0, []
    for before, word in zip(["", *words], words, strict=False):
        depth += (word in "{[") - (word in "}]")
        if depth == 1 and before in ("{", ",") and word.startswith('"'):
            keys.append(word)
    root = resolve(schema, schema)
    if not keys or not isinstance(properties := root.get("properties"), dict):
        return schema, begun

    def place(name: str) -> int:
        spelled = json.dumps(name, ensure_ascii=False)
        return next((n for n, key in enumerate(keys) if spelled.startswith(key)), len(keys))

    return root | {"properties": {k: properties[k] for k in sorted(properties, key=place)}}, begun
