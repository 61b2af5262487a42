"""Repair a server's list of tools, so that one malformed entry does not fail the others."""

from typing import Any

from fireside.templates.parsing.metaschema import (
    SUBSCHEMA_KEYWORDS,
    SUBSCHEMA_LIST_KEYWORDS,
    SUBSCHEMA_MAP_KEYWORDS,
    find_schema_error,
)


def repair_tools(entries: Any) -> list[dict[str, Any]]:
    """Keep the entries that can be called, with only the fields that the model sees."""
    return [
        {
            "name": entry["name"],
            "description": str(entry.get("description") or "").strip(),
            "inputSchema": _repair_input_schema(entry.get("inputSchema")),
        }
        for entry in entries or []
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


def _repair_input_schema(original: Any) -> dict[str, Any]:
    """Make a schema valid, with its top-level keywords in the forms that MCP requires."""
    schema = _drop_invalid(original)
    schema["type"] = "object"
    for keyword, kind in {"$schema": str, "properties": dict, "required": list}.items():
        if not isinstance(schema.get(keyword), kind):
            schema.pop(keyword, None)
    if properties := schema.get("properties"):
        schema["properties"] = {name: _drop_invalid(each) for name, each in properties.items()}
    return schema


def _drop_invalid(schema: Any) -> dict[str, Any]:
    """Drop a schema's invalid keywords. The server still checks a call by its own rules."""
    if not isinstance(schema, dict):
        return {}
    kept = {}
    for keyword, value in schema.items():
        if find_schema_error({keyword: value}):
            value = _repair_subschemas(keyword, value)
        if not find_schema_error({keyword: value}):
            kept[keyword] = value
    return kept


def _repair_subschemas(keyword: str, value: Any) -> Any:
    if keyword in SUBSCHEMA_LIST_KEYWORDS and isinstance(value, list):
        return [_drop_invalid(each) for each in value]
    if keyword in SUBSCHEMA_MAP_KEYWORDS and isinstance(value, dict):
        return {name: _drop_invalid(each) for name, each in value.items()}
    return _drop_invalid(value) if keyword in SUBSCHEMA_KEYWORDS else value
