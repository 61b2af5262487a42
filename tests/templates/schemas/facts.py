"""Finds the facts of a tool that a prompt does not carry, by changing each in turn."""

import json
import re

from msgspec.structs import replace

from tests.templates.helpers import ask, text_of

# These tell a model nothing that the rest does not.
LABELS = {"title", "$schema", "discriminator", "$defs", "definitions"}
EMPTY = [
    ("default", None),
    ("description", ""),
    ("propertyNames", {"type": "string"}),
    ("additionalProperties", True),
    ("additionalProperties", False),
    ("minimum", 1 - 2**53),
    ("maximum", 2**53 - 1),
]
UNIONS = {"anyOf", "oneOf", "allOf", "prefixItems", "items"}
SINGLE = {"items", "additionalProperties", "propertyNames", "not"}


def missing_facts(chat, tool):
    """Yield where each lost fact is: its text is missing, or changing it changes nothing."""

    def prompt(**changes):
        return text_of(chat.render(ask(tools=[replace(tool, **changes)])))

    root, whole = tool.parameters, prompt()
    shown = normalize(whole)
    if normalize(tool.name) not in shown or normalize(tool.description) not in shown:
        yield ("the name or the description",)
    if normalize(json.dumps(root, ensure_ascii=False)) in shown:
        return
    for path, other, text in facts(root, (), root, set()):
        if normalize(text) not in shown or prompt(parameters=put(root, path, other)) == whole:
            yield path


def normalize(text):
    """A text without the spacing, quotes and escapes in which templates differ."""
    return re.sub(r"\\u[0-9a-f]{4}|&#?\w+;|\\+[nt]|[^A-Za-z0-9]", "", text)


def facts(schema, path, root, seen):
    """Yield each fact's path, another value for that place, and the text that must be shown."""
    if not isinstance(schema, dict) or path in seen:
        return
    seen.add(path)
    top = get(root, steps_of(root["$ref"])) if "$ref" in root else root
    for key, value in schema.items():
        here = (*path, key)
        if key in LABELS or (key, value) in EMPTY:
            continue
        if key == "$ref":
            yield from facts(get(root, steps_of(value)), steps_of(value), root, seen)
        elif key == "properties":
            for name, inner in value.items():
                yield here, {k: v for k, v in value.items() if k != name}, name
                yield from facts(inner, (*here, name), root, seen)
        elif key in UNIONS and isinstance(value, list):
            for n, inner in enumerate(value):
                if inner == {"type": "null"}:
                    yield here, value[:n] + value[n + 1 :], ""
                elif inner != {"not": {}}:
                    yield from facts(inner, (*here, n), root, seen)
        elif key in SINGLE:
            yield from facts(value, here, root, seen)
        elif key in ("required", "enum", "type") and isinstance(value, list):
            for n, item in enumerate(value):
                yield (
                    here,
                    value[:n] + value[n + 1 :],
                    item if key == "enum" and is_text(item) else "",
                )
        # Arguments are always an object.
        elif key == "type" and schema is top:
            continue
        elif key == "type":
            yield here, "string" if value == "boolean" else "boolean", ""
        else:
            yield here, other_than(value), value if is_text(value) else ""


def steps_of(reference):
    return tuple(int(step) if step.isdigit() else step for step in reference.split("/")[1:])


def is_text(value):
    return isinstance(value, str)


def other_than(value):
    match value:
        case bool():
            return not value
        case int() | float():
            return value + 1
        case str():
            return value + "x"
        case list():
            return [*value, "x"]
    return {"x": 1}


def get(value, path):
    return get(value[path[0]], path[1:]) if path else value


def put(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = put(value[path[0]], path[1:], new)
    return copy
