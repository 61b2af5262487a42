"""The little that calls need to know of a JSON schema, which may be malformed."""

from typing import Any

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "object" if isinstance(value, dict) else "array")


def resolve(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """The schema, with a reference at its top followed."""
    if not isinstance(schema, dict):
        return {}
    if isinstance(parts := schema.get("allOf"), list) and len(parts) == 1:
        return resolve(parts[0], root) | {key: schema[key] for key in schema if key != "allOf"}
    reference = schema.get("$ref")
    if not isinstance(reference, str):
        return schema
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    if not isinstance(target, dict):
        return schema
    return target | {key: value for key, value in schema.items() if key != "$ref"}


def properties(parameters: dict[str, Any]) -> dict[str, Any]:
    found = resolve(parameters, parameters).get("properties")
    return found if isinstance(found, dict) else {}


def property_schema(schema: dict[str, Any], key: str, root: dict[str, Any]) -> dict[str, Any]:
    return resolve(properties(schema).get(key), root)


def branches(schema: dict[str, Any], root: dict[str, Any]) -> list[dict[str, Any]]:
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


def choices(schema: dict[str, Any]) -> list[Any]:
    """The values that `const` or `enum` allow."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def types_in(schema: dict[str, Any], root: dict[str, Any]) -> set[str]:
    """The JSON types that a schema names."""
    types = set()
    for branch in branches(schema, root):
        types |= {type_of(value) for value in choices(branch)}
        if isinstance(branch.get("type"), str):
            types.add(branch["type"].lower())
    return types | {"integer"} if "number" in types else types
