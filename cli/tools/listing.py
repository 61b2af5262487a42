"""A server's list of tools, repaired so that one careless entry does not spoil the others."""

from typing import Any

from fireside.templates.parsing.metaschema import LISTED, NAMED, ONE, schema_problem


def repaired_tools(listed: Any) -> list[dict[str, Any]]:
    """The entries that can be called, with only the fields that the model is given."""
    return [
        {
            "name": entry["name"],
            "description": str(entry.get("description") or "").strip(),
            "inputSchema": _input_schema(entry.get("inputSchema")),
        }
        for entry in listed or []
        if _is_callable(entry)
    ]


def _is_callable(entry: Any) -> bool:
    match entry:
        # It runs only as one of MCP's background tasks, which we do not start.
        case {"execution": {"taskSupport": "required"}}:
            return False
        case {"name": str(name)}:
            return bool(name) and name.isprintable()
    return False


def _input_schema(given: Any) -> dict[str, Any]:
    """A valid schema, with the few keywords at its top in the only forms that MCP allows."""
    schema = _valid(given)
    schema["type"] = "object"
    for keyword, kind in {"$schema": str, "properties": dict, "required": list}.items():
        if not isinstance(schema.get(keyword), kind):
            schema.pop(keyword, None)
    if properties := schema.get("properties"):
        schema["properties"] = {name: _valid(each) for name, each in properties.items()}
    return schema


def _valid(schema: Any) -> dict[str, Any]:
    """The schema without its invalid keywords. The server still checks a call by its own rules."""
    if not isinstance(schema, dict):
        return {}
    kept = {}
    for keyword, value in schema.items():
        if schema_problem({keyword: value}):
            value = _with_valid_subschemas(keyword, value)
        if not schema_problem({keyword: value}):
            kept[keyword] = value
    return kept


def _with_valid_subschemas(keyword: str, value: Any) -> Any:
    if keyword in LISTED and isinstance(value, list):
        return [_valid(each) for each in value]
    if keyword in NAMED and isinstance(value, dict):
        return {name: _valid(each) for name, each in value.items()}
    return _valid(value) if keyword in ONE else value
