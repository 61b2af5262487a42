"""Checks that a JSON value is a well-formed schema in any draft of JSON Schema.

The drafts' own metaschemas take milliseconds for each tool, and each rejects the others' spellings.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert

Size = Annotated[float, Meta(ge=0)] | None
Names = list[str] | None

# Draft 3 has "any". Ollama's clients write "" for no type.
TYPES = {"array", "boolean", "integer", "null", "number", "object", "string", "any", ""}
# The keywords that hold one subschema, a list of them, or a map from names to them.
SUBSCHEMA_KEYWORDS = {
    "items",
    "additionalItems",
    "unevaluatedItems",
    "contains",
    "not",
    "if",
    "then",
    "else",
}
SUBSCHEMA_KEYWORDS |= {"additionalProperties", "unevaluatedProperties", "propertyNames"}
SUBSCHEMA_LIST_KEYWORDS = {"items", "prefixItems", "allOf", "anyOf", "oneOf"}
SUBSCHEMA_MAP_KEYWORDS = {
    "properties",
    "patternProperties",
    "dependentSchemas",
    "$defs",
    "definitions",
}


class Keywords(Struct, rename="camel"):
    """The keywords that hold no subschema. Typed languages write null for an absent one."""

    type: str | Names = None
    description: str | None = None
    enum: list[Any] | None = None
    format: str | None = None
    pattern: str | None = None
    # Draft 3 marks each property as required, and draft 4 each bound as exclusive.
    required: Names | bool = None
    exclusive_minimum: float | bool | None = None
    exclusive_maximum: float | bool | None = None
    minimum: float | None = None
    maximum: float | None = None
    multiple_of: Annotated[float, Meta(gt=0)] | None = None
    min_length: Size = None
    max_length: Size = None
    min_items: Size = None
    max_items: Size = None
    min_contains: Size = None
    max_contains: Size = None
    min_properties: Size = None
    max_properties: Size = None
    unique_items: bool | None = None
    dependent_required: dict[str, list[str]] | None = None


def find_schema_error(schema: object, path: str = "$") -> str | None:
    """Describe the first error in a schema, with its path. The text quotes the schema."""
    # Lua and PHP write an empty object as [].
    if isinstance(schema, bool) or schema == []:
        return None
    if not isinstance(schema, dict):
        return f"`{path}` must be an object"
    try:
        types = convert(schema, Keywords).type or ""
    except ValidationError as error:
        problem, _, keyword = str(error).partition(" - at `$")
        return f"`{path}{keyword}: {problem.lower()}"
    # Gemini's clients write types in capitals, and Ollama's join them with commas.
    for name in types.split(",") if isinstance(types, str) else types:
        if name.strip().lower() not in TYPES:
            return f"`{path}.type` is {name[:40]!r}, which is no JSON type"
    if not isinstance(schema.get("$ref") or "", str):
        return f"`{path}.$ref` must be a string"
    for keyword, value in schema.items():
        if value not in (None, []) and (found := _find_subschema_error(keyword, value, path)):
            return found
    return None


def _find_subschema_error(keyword: str, value: object, path: str) -> str | None:
    path = f"{path}.{keyword}"
    if keyword in SUBSCHEMA_LIST_KEYWORDS and isinstance(value, list):
        inner = (find_schema_error(each, f"{path}[{n}]") for n, each in enumerate(value))
    elif keyword in SUBSCHEMA_MAP_KEYWORDS and isinstance(value, dict):
        inner = (find_schema_error(each, f"{path}.{name[:40]}") for name, each in value.items())
    elif keyword in SUBSCHEMA_KEYWORDS:
        return find_schema_error(value, path)
    elif keyword in SUBSCHEMA_LIST_KEYWORDS or keyword in SUBSCHEMA_MAP_KEYWORDS:
        return f"`{path}` must be {'a list' if keyword in SUBSCHEMA_LIST_KEYWORDS else 'an object'}"
    else:
        return None
    return next(filter(None, inner), None)
