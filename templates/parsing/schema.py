"""Helpers that walk a JSON schema, and tolerate a malformed one."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from fireside.templates.parsing.metaschema import (
    SUBSCHEMA_KEYWORDS,
    SUBSCHEMA_LIST_KEYWORDS,
    SUBSCHEMA_MAP_KEYWORDS,
)

Json = dict[str, Any]

# Bounds `_flatten`, since a reference may lead back to its own union.
_MAX_PARTS = 1000
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


def json_type(value: object) -> str:
    return _TYPES.get(type(value), "object" if isinstance(value, dict) else "array")


def map_subschemas(schema: Json, transform: Callable[[Json], Json]) -> Json:
    """Copy a schema, applying `transform` to each of its direct subschemas."""

    def apply(value: Any) -> Any:
        if isinstance(value, list):
            return [apply(item) for item in value]
        return transform(value) if isinstance(value, dict) else value

    copy = dict(schema)
    for key, value in schema.items():
        if key in SUBSCHEMA_KEYWORDS or key in SUBSCHEMA_LIST_KEYWORDS:
            copy[key] = apply(value)
        elif key in SUBSCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            copy[key] = {name: apply(inner) for name, inner in value.items()}
    return copy


def follow_ref(reference: Any, root: Json) -> Json | None:
    """The schema that a `$ref` points to, if it is a JSON pointer into `root`."""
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


def unwrap_all_of(schema: Json) -> Json:
    """Copy a schema, inlining a one-item `allOf`. Older drafts use one to annotate a `$ref`."""
    match schema.get("allOf"):
        case [dict(part)]:
            return unwrap_all_of(part) | {key: schema[key] for key in schema if key != "allOf"}
    return dict(schema)


def resolve(schema: Any, root: Json) -> Json:
    """The schema, with a reference at its top followed."""
    schema = unwrap_all_of(schema) if isinstance(schema, dict) else {}
    target = follow_ref(schema.get("$ref"), root)
    return schema if target is None else target | {k: schema[k] for k in schema if k != "$ref"}


def extract_subschema(schema: Json, root: Json) -> Json:
    """Make a part of `root` a standalone schema, with the definitions that it refers to."""
    names: dict[str, str] = {}
    pending: list[tuple[str, Json]] = []

    def relocate(node: Json) -> Json:
        node = {k: v for k, v in node.items() if k not in ("$defs", "definitions", "$id")}
        if (target := follow_ref(reference := node.get("$ref", ""), root)) is not None:
            if reference not in names:
                names[reference] = f"d{len(names)}"
                pending.append((names[reference], target))
            node["$ref"] = f"#/$defs/{names[reference]}"
        return map_subschemas(node, relocate)

    result = relocate(schema)
    while pending:
        name, target = pending.pop()
        result.setdefault("$defs", {})[name] = relocate(target)
    return result


def properties(parameters: Json) -> Json:
    found = resolve(parameters, parameters).get("properties")
    return found if isinstance(found, dict) else {}


def property_schema(schema: Json, key: str, root: Json) -> Json:
    """The schema of a property, looked up in the object and in all of its unions."""
    parts = _flatten(schema, root)
    found = [properties(part)[key] for part in parts if key in properties(part)]
    found = found or [part.get("additionalProperties") for part in parts[:1]]
    return resolve(found[0], root) if len(found) == 1 else {"anyOf": found}


def _flatten(schema: Json, root: Json) -> list[Json]:
    """The schema and all that its unions and `allOf` hold, with references followed."""
    parts = [resolve(schema, root)]
    for part in parts:
        for key in "anyOf", "oneOf", "allOf":
            inner = part[key] if isinstance(part.get(key), list) else []
            parts += (resolve(each, root) for each in inner[: max(_MAX_PARTS - len(parts), 0)])
    return parts


def branches(schema: Json, root: Json) -> list[Json]:
    """The schema's alternatives, each of one type at most."""
    if values := enum_values(schema):
        types = dict.fromkeys(map(json_type, values))
        return [{"type": t, "enum": [v for v in values if json_type(v) == t]} for t in types]
    options = schema.get("anyOf") or schema.get("oneOf")
    if isinstance(options, list):
        return [resolve(option, root) for option in options]
    if isinstance(schema.get("type"), list):
        return [schema | {"type": type} for type in schema["type"]]
    return [schema]


def enum_values(schema: Json) -> list[Any]:
    """The values that `const` or `enum` allow."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def allowed_types(schema: Json, root: Json) -> set[str]:
    """The JSON types that a schema names."""
    types = set()
    for part in _flatten(schema, root):
        declared = part.get("type")
        names = declared if isinstance(declared, list) else [declared]
        own = {name.lower() for name in names if isinstance(name, str)}
        types |= set(map(json_type, enum_values(part))) or own
    return types | {"integer"} if "number" in types else types
