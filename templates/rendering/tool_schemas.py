"""Adapts a tool's schema to a template that renders only some keywords, so that none is lost.

References are inlined, and unions get a type. Each keyword that the template would still omit goes,
as JSON, into the nearest description that it shows. What it shows is found by probing: a keyword is
shown if changing its value changes the prompt.
"""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from fireside.templates.conversation import Tool
from fireside.templates.errors import TemplateError
from fireside.templates.parsing.schema import (
    Json,
    enum_values,
    follow_ref,
    json_type,
    map_subschemas,
    unwrap_all_of,
)
from fireside.templates.sandbox.limits import budget

# The limit on a tool's subschemas once references are inlined, which can grow exponentially.
MAX_SCHEMAS = 5000
# Long, because some templates show a nested object only while it is short.
_PROBE_NAME = "probe_argument_" + "long_" * 10
# Gemma 4's template takes an argument with a name like these for a keyword, and skips it.
_KEYWORD_NAMES = {
    "description",
    "type",
    "properties",
    "required",
    "nullable",
    "items",
    "enum",
    "title",
}
# Keywords and values that tell a model nothing, and so are not copied into a description.
_UNINFORMATIVE_KEYWORDS = {"title", "$schema", "$id", "discriminator"}
_UNINFORMATIVE_VALUES: Json = {
    "description": "",
    "default": None,
    "required": [],
    "properties": {},
    "items": {},
    "propertyNames": {"type": "string"},
    # zod bounds every integer.
    "minimum": 1 - 2**53,
    "maximum": 2**53 - 1,
}
_PROBE_VALUES: dict[str, tuple[Any, Any]] = {
    "string": ("probe-one", "probe-two"),
    "integer": (1, 2),
    "number": (1.5, 2.5),
    "boolean": (True, False),
    "null": (None, "probe"),
    "object": tuple(
        {"type": "object", "properties": {_PROBE_NAME: {"minimum": n}}} for n in (1, 2)
    ),
}
_VERBATIM_PROBE = {
    "type": "object",
    "properties": {_PROBE_NAME: {"anyOf": [{"$ref": "#/$defs/Probe"}], "description": "Probe"}},
    "$defs": {"Probe": {"minimum": 1}},
}


class Position(NamedTuple):
    """A subschema's position and type, which decide how a template renders it."""

    parent: "Position | None"
    # The property's name, or None for an array's items.
    name: str | None
    # Its `type`, as JSON.
    type: str
    has_enum: bool


class ToolSchemaAdapter:
    """Adapts tools to one template, and caches what probing it has found."""

    def __init__(self, render: Callable[[Tool], str]) -> None:
        """`render` gives the prompt with this one tool, or "" if the template fails."""
        self._render = render
        self._shows = lru_cache(4096)(self._probe)
        prompt = _normalize(render(Tool("probe", "Probe", _VERBATIM_PROBE)))
        self._renders_verbatim = _normalize(json.dumps(_VERBATIM_PROBE)) in prompt

    def adapt(self, tool: Tool) -> Tool:
        # A template may take a schema with no `properties` at its top for an empty one.
        if self._renders_verbatim and "$ref" not in tool.parameters:
            return tool
        root = {"type": "object"} | _inline_refs(tool.parameters)
        parameters, omitted = self._adapt(root, None, None)
        # Arguments are always an object.
        if omitted.pop("type", None):
            parameters["type"] = "object"
        return replace(
            tool, description=_describe(tool.description, omitted), parameters=parameters
        )

    def _adapt(self, schema: Json, parent: Position | None, name: str | None) -> tuple[Json, Json]:
        """Split a schema into what the template shows, and what no description here can hold."""
        budget.get().step()
        position = Position(parent, name, json.dumps(schema.get("type")), "enum" in schema)
        shown: Json = {}
        omitted: Json = {}
        for key, value in schema.items():
            if key == "properties" and isinstance(value, dict):
                shown[key], omitted[key] = self._adapt_properties(value, position)
            elif key == "items" and isinstance(value, dict) and self._shows_child(position, None):
                shown[key], omitted[key] = self._adapt(value, position, None)
            elif key == "required" and "properties" not in schema:
                omitted[key] = value
            elif self._shows(position, key, _value_kind(value)):
                shown[key] = value
            else:
                omitted[key] = value
        omitted = {
            key: value for key, value in omitted.items() if not _is_uninformative(key, value)
        }
        if parent and self._shows(position, "description", "string"):
            # Some templates fail on an argument that has no description.
            if omitted or not self._shows(position, "", ""):
                shown["description"] = _describe(shown.get("description", ""), omitted)
            omitted = {}
        return shown, omitted

    def _adapt_properties(self, properties: Json, position: Position) -> tuple[Json, Json]:
        shown: Json = {}
        omitted: Json = {}
        for name, schema in properties.items():
            schema = schema if isinstance(schema, dict) else {}
            probe_names = [_PROBE_NAME, name] if name in _KEYWORD_NAMES else [_PROBE_NAME]
            if not all(self._shows_child(position, each) for each in probe_names):
                omitted[name] = _compact(schema)
                continue
            shown[name], rest = self._adapt(schema, position, _PROBE_NAME)
            if rest:
                omitted[name] = rest
        return shown, omitted

    def _shows_child(self, position: Position, name: str | None) -> bool:
        """Whether the template shows a property, or with no `name` an array's items, at all."""
        return self._shows(Position(position, name, '"string"', False), "type", "string")

    def _probe(self, position: Position, key: str, kind: str) -> bool:
        """Whether a keyword's value is shown. With no `key`, whether a bare schema renders."""
        schema = _probe_schema(position)
        if not key:
            return bool(self._render(_probe_tool({"type": schema.get("type")}, position)))
        pair: tuple[Any, Any]
        if key == "type" and kind.startswith("array"):
            pair = (schema["type"], [*schema["type"], "object"][1:])
        elif key == "type":
            pair = (schema.get("type"), "string" if position.type == '"boolean"' else "boolean")
        elif key == "required" and kind.startswith("array"):
            schema["properties"] = {_PROBE_NAME: {"type": "string", "description": "Probe"}}
            pair = ([_PROBE_NAME], [])
        elif kind.startswith("array"):
            first, second = _PROBE_VALUES.get(
                kind.removeprefix("array of "), _PROBE_VALUES["object"]
            )
            pair = ([first], [second])
        else:
            pair = _PROBE_VALUES[kind]
        one, other = (self._render(_probe_tool(schema | {key: value}, position)) for value in pair)
        return bool(one) and one != other


def _probe_schema(position: Position) -> Json:
    schema = {"type": json.loads(position.type), "description": "Probe"}
    schema |= {"enum": ["probe"]} if position.has_enum else {}
    return {key: value for key, value in schema.items() if value is not None}


def _probe_tool(schema: Json, position: Position) -> Tool:
    while position.parent:
        inner = (
            {"items": schema} if position.name is None else {"properties": {position.name: schema}}
        )
        position = position.parent
        schema = _probe_schema(position) | inner
    return Tool("probe", "Probe", schema)


def _value_kind(value: Any) -> str:
    if not isinstance(value, list):
        return json_type(value)
    return f"array of {json_type(value[0]) if value else 'string'}"


def _inline_refs(root: Json) -> Json:
    """Inline every `$ref`. A recursive definition stops where it first refers to itself."""
    count = 0

    def expand(schema: Json, ancestors: tuple[str, ...]) -> Json:
        nonlocal count
        if (count := count + 1) > MAX_SCHEMAS:
            raise TemplateError(f"a tool has more than {MAX_SCHEMAS:,} schemas")
        schema = {k: v for k, v in schema.items() if k not in ("$defs", "definitions")}
        schema = unwrap_all_of(schema)
        reference = schema.pop("$ref", "")
        if (target := follow_ref(reference, root)) is None:
            return _simplify_types(map_subschemas(schema, lambda inner: expand(inner, ancestors)))
        if reference not in ancestors:
            return expand(target | schema, (*ancestors, reference))
        name = reference.rpartition("/")[2].strip("#") or "object"
        description = f"{schema.get('description', '')} (another {name}, as above)".lstrip()
        return schema | {"type": target.get("type", "object"), "description": description}

    return expand(root, ("#",))


def _simplify_types(schema: Json) -> Json:
    """Rewrite unions and `const` with what most templates know: `type`, `enum` and `nullable`."""
    schema = dict(schema)
    union = next((key for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list)), None)
    types = schema.get("type") or []
    if union and all(isinstance(branch, dict) for branch in schema[union]):
        options: list[Json] = [
            b for b in schema[union] if b.get("type") != "null" and b != {"not": {}}
        ]
        if any(branch.get("type") == "null" for branch in schema[union]):
            schema["nullable"] = True
        schema[union] = options
        if len(options) == 1 and not options[0].keys() & schema.keys() - {"description", "title"}:
            del schema[union]
            return options[0] | schema
        if not types and all(isinstance(branch.get("type"), str) for branch in options):
            types = [branch["type"] for branch in options]
            if all(len(branch) == 1 for branch in options):
                del schema[union]
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    types = types or [json_type(value) for value in enum_values(schema)]
    if isinstance(types, list) and types:
        names = [name for name in dict.fromkeys(map(str, types)) if name != "null"] or ["null"]
        if "null" in types and names != ["null"]:
            schema["nullable"] = True
        schema["type"] = names[0] if len(names) == 1 else names
    return schema


def _is_uninformative(key: str, value: Any) -> bool:
    open_or_closed = key == "additionalProperties" and value in (True, False, {})
    return (
        key in _UNINFORMATIVE_KEYWORDS
        or open_or_closed
        or _UNINFORMATIVE_VALUES.get(key, ...) == value
    )


def _compact(schema: Json) -> Json:
    return map_subschemas(
        {k: v for k, v in schema.items() if not _is_uninformative(k, v)}, _compact
    )


def _describe(description: Any, omitted: Json) -> str:
    """Append the omitted keywords to a description, as JSON."""
    note = f"Schema: {json.dumps(_compact(omitted), ensure_ascii=False)}" if omitted else ""
    return " ".join(str(text) for text in (description, note) if text)


def _normalize(text: str) -> str:
    """Strip the whitespace and punctuation in which templates differ."""
    return re.sub(r"\W", "", text)
