"""Reads a JSON schema, which may be malformed."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from fireside.templates.parsing.metaschema import LISTED, NAMED, ONE

Json = dict[str, Any]

# A reference may lead back to its own union.
_MAX_PARTS = 1000
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "object" if isinstance(value, dict) else "array")


def each_subschema(schema: Json, change: Callable[[Json], Json]) -> Json:
    """A copy of the schema, with `change` applied to each schema directly inside it."""

    def changed(value: Any) -> Any:
        if isinstance(value, list):
            return [changed(item) for item in value]
        return change(value) if isinstance(value, dict) else value

    copy = dict(schema)
    for key, value in schema.items():
        if key in ONE or key in LISTED:
            copy[key] = changed(value)
        elif key in NAMED and isinstance(value, dict):
            copy[key] = {name: changed(inner) for name, inner in value.items()}
    return copy


def target_of(reference: Any, root: Json) -> Json | None:
    """What a `$ref` points to, if it is a JSON pointer into `root`."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        if not isinstance(target, dict):
            return None
        target = target.get(step.replace("~1", "/").replace("~0", "~"))
    return target if isinstance(target, dict) else None


def unwrapped(schema: Json) -> Json:
    """A copy without an `allOf` of one part, which older drafts need to describe a `$ref`."""
    match schema.get("allOf"):
        case [dict(part)]:
            return unwrapped(part) | {key: schema[key] for key in schema if key != "allOf"}
    return dict(schema)


def resolve(schema: Any, root: Json) -> Json:
    """The schema, with a reference at its top followed."""
    schema = unwrapped(schema) if isinstance(schema, dict) else {}
    target = target_of(schema.get("$ref"), root)
    return schema if target is None else target | {k: schema[k] for k in schema if k != "$ref"}


def detached(schema: Json, root: Json) -> Json:
    """A part of `root` as a schema of its own, with the definitions that it refers to."""
    names: dict[str, str] = {}
    waiting: list[tuple[str, Json]] = []

    def moved(node: Json) -> Json:
        node = {k: v for k, v in node.items() if k not in ("$defs", "definitions", "$id")}
        if (target := target_of(reference := node.get("$ref", ""), root)) is not None:
            if reference not in names:
                names[reference] = f"d{len(names)}"
                waiting.append((names[reference], target))
            node["$ref"] = f"#/$defs/{names[reference]}"
        return each_subschema(node, moved)

    result = moved(schema)
    while waiting:
        name, target = waiting.pop()
        result.setdefault("$defs", {})[name] = moved(target)
    return result


def properties(parameters: Json) -> Json:
    found = resolve(parameters, parameters).get("properties")
    return found if isinstance(found, dict) else {}


def property_schema(schema: Json, key: str, root: Json) -> Json:
    """The schema of a key, wherever among the object's parts it is given."""
    parts = _parts(schema, root)
    found = [properties(part)[key] for part in parts if key in properties(part)]
    found = found or [part.get("additionalProperties") for part in parts[:1]]
    return resolve(found[0], root) if len(found) == 1 else {"anyOf": found}


def _parts(schema: Json, root: Json) -> list[Json]:
    """The schema and all that its unions and `allOf` hold, with references followed."""
    parts = [resolve(schema, root)]
    for part in parts:
        for key in "anyOf", "oneOf", "allOf":
            inner = part[key] if isinstance(part.get(key), list) else []
            parts += (resolve(each, root) for each in inner[: max(_MAX_PARTS - len(parts), 0)])
    return parts


def branches(schema: Json, root: Json) -> list[Json]:
    """The schema's alternatives, each of one type at most."""
    if values := choices(schema):
        types = dict.fromkeys(map(type_of, values))
        return [{"type": t, "enum": [v for v in values if type_of(v) == t]} for t in types]
    options = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(options, list):
        return [resolve(option, root) for option in options]
    if isinstance(schema.get("type"), list):
        return [schema | {"type": type} for type in schema["type"]]
    return [schema]


def choices(schema: Json) -> list[Any]:
    """The values that `const` or `enum` allow."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def types_in(schema: Json, root: Json) -> set[str]:
    """The JSON types that a schema names."""
    types = set()
    for part in _parts(schema, root):
        named = part.get("type")
        names = named if isinstance(named, list) else [named]
        own = {name.lower() for name in names if isinstance(name, str)}
        types |= set(map(type_of, choices(part))) or own
    return types | {"integer"} if "number" in types else types
