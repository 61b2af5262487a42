"""Fits a tool's schema to a template that shows only a part of one, so that nothing is lost.

References are written out, and unions get a type. Each rule that the template would still leave
out goes, as JSON, into the nearest description that it shows. What it shows is learned by asking:
a rule is shown if changing the rule changes the prompt.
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
    choices,
    each_subschema,
    target_of,
    type_of,
    unwrapped,
)
from fireside.templates.sandbox.limits import budget

# How many schemas one tool may grow to, since shared definitions can multiply without end.
MAX_SCHEMAS = 5000
# Long, because some templates show a nested object only while it is short.
_NAME = "probe_argument_" + "long_" * 10
# Gemma 4's template takes an argument with a name like these for a keyword, and skips it.
_KEYWORDS = {"description", "type", "properties", "required", "nullable", "items", "enum", "title"}
# What tells a model nothing, and so is not worth a place in a description.
_SILENT = {"title", "$schema", "$id", "discriminator"}
_SILENT_VALUES: Json = {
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
_SAMPLES: dict[str, tuple[Any, Any]] = {
    "string": ("probe-one", "probe-two"),
    "integer": (1, 2),
    "number": (1.5, 2.5),
    "boolean": (True, False),
    "null": (None, "probe"),
    "object": tuple({"type": "object", "properties": {_NAME: {"minimum": n}}} for n in (1, 2)),
}
_WHOLE = {
    "type": "object",
    "properties": {_NAME: {"anyOf": [{"$ref": "#/$defs/Probe"}], "description": "Probe"}},
    "$defs": {"Probe": {"minimum": 1}},
}


class Place(NamedTuple):
    """What decides how a template treats a schema: where it stands, and what kind it is."""

    parent: "Place | None"
    # The property's name, or None for an array's items.
    name: str | None
    # Its `type`, as JSON.
    type: str
    has_enum: bool


class Lister:
    def __init__(self, render: Callable[[Tool], str]) -> None:
        """`render` gives the prompt with this one tool, or "" if the template fails."""
        self._render = render
        self._shows = lru_cache(4096)(self._probe)
        whole = _words(render(Tool("probe", "Probe", _WHOLE)))
        self._verbatim = _words(json.dumps(_WHOLE)) in whole

    def fit(self, tool: Tool) -> Tool:
        # A template may take a schema with no `properties` at its top for an empty one.
        if self._verbatim and "$ref" not in tool.parameters:
            return tool
        root = {"type": "object"} | _written_out(tool.parameters)
        parameters, lost = self._fit(root, None, None)
        # Arguments are always an object.
        if lost.pop("type", None):
            parameters["type"] = "object"
        return replace(tool, description=_noted(tool.description, lost), parameters=parameters)

    def _fit(self, schema: Json, parent: Place | None, name: str | None) -> tuple[Json, Json]:
        """The part of a schema that is shown, and the part that found no description."""
        budget.get().step()
        place = Place(parent, name, json.dumps(schema.get("type")), "enum" in schema)
        shown: Json = {}
        lost: Json = {}
        for key, value in schema.items():
            if key == "properties" and isinstance(value, dict):
                shown[key], lost[key] = self._fit_properties(value, place)
            elif key == "items" and isinstance(value, dict) and self._holds(place, None):
                shown[key], lost[key] = self._fit(value, place, None)
            elif key == "required" and "properties" not in schema:
                lost[key] = value
            elif self._shows(place, key, _kind(value)):
                shown[key] = value
            else:
                lost[key] = value
        lost = {key: value for key, value in lost.items() if not _silent(key, value)}
        if parent and self._shows(place, "description", "string"):
            # Some templates fail on an argument that has no description.
            if lost or not self._shows(place, "", ""):
                shown["description"] = _noted(shown.get("description", ""), lost)
            lost = {}
        return shown, lost

    def _fit_properties(self, properties: Json, place: Place) -> tuple[Json, Json]:
        shown: Json = {}
        lost: Json = {}
        for name, schema in properties.items():
            schema = schema if isinstance(schema, dict) else {}
            alike = [_NAME, name] if name in _KEYWORDS else [_NAME]
            if not all(self._holds(place, each) for each in alike):
                lost[name] = _terse(schema)
                continue
            shown[name], rest = self._fit(schema, place, _NAME)
            if rest:
                lost[name] = rest
        return shown, lost

    def _holds(self, place: Place, name: str | None) -> bool:
        """Whether a property, or an array's items, are shown at all."""
        return self._shows(Place(place, name, '"string"', False), "type", "string")

    def _probe(self, place: Place, key: str, kind: str) -> bool:
        """Whether a keyword's value is shown. With no `key`, whether a bare schema renders."""
        schema = _sample(place)
        if not key:
            return bool(self._render(_tool_around({"type": schema.get("type")}, place)))
        pair: tuple[Any, Any]
        if key == "type" and kind.startswith("array"):
            pair = (schema["type"], [*schema["type"], "object"][1:])
        elif key == "type":
            pair = (schema.get("type"), "string" if place.type == '"boolean"' else "boolean")
        elif key == "required" and kind.startswith("array"):
            schema["properties"] = {_NAME: {"type": "string", "description": "Probe"}}
            pair = ([_NAME], [])
        elif kind.startswith("array"):
            first, second = _SAMPLES.get(kind.removeprefix("array of "), _SAMPLES["object"])
            pair = ([first], [second])
        else:
            pair = _SAMPLES[kind]
        one, other = (self._render(_tool_around(schema | {key: value}, place)) for value in pair)
        return bool(one) and one != other


def _sample(place: Place) -> Json:
    schema = {"type": json.loads(place.type), "description": "Probe"}
    schema |= {"enum": ["probe"]} if place.has_enum else {}
    return {key: value for key, value in schema.items() if value is not None}


def _tool_around(schema: Json, place: Place) -> Tool:
    while place.parent:
        inner = {"items": schema} if place.name is None else {"properties": {place.name: schema}}
        place = place.parent
        schema = _sample(place) | inner
    return Tool("probe", "Probe", schema)


def _kind(value: Any) -> str:
    if not isinstance(value, list):
        return type_of(value)
    return f"array of {type_of(value[0]) if value else 'string'}"


def _written_out(root: Json) -> Json:
    """The schema with no references. A definition is cut where it first meets itself."""
    count = 0

    def expand(schema: Json, within: tuple[str, ...]) -> Json:
        nonlocal count
        if (count := count + 1) > MAX_SCHEMAS:
            raise TemplateError(f"a tool has more than {MAX_SCHEMAS:,} schemas")
        schema = {k: v for k, v in schema.items() if k not in ("$defs", "definitions")}
        schema = unwrapped(schema)
        reference = schema.pop("$ref", "")
        if (target := target_of(reference, root)) is None:
            return _typed(each_subschema(schema, lambda inner: expand(inner, within)))
        if reference not in within:
            return expand(target | schema, (*within, reference))
        name = reference.rpartition("/")[2].strip("#") or "object"
        about = f"{schema.get('description', '')} (another {name}, as above)".lstrip()
        return schema | {"type": target.get("type", "object"), "description": about}

    return expand(root, ("#",))


def _typed(schema: Json) -> Json:
    """The same rules in the words that most templates know: `type`, `enum` and `nullable`."""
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
    types = types or [type_of(value) for value in choices(schema)]
    if isinstance(types, list) and types:
        names = [name for name in dict.fromkeys(map(str, types)) if name != "null"] or ["null"]
        if "null" in types and names != ["null"]:
            schema["nullable"] = True
        schema["type"] = names[0] if len(names) == 1 else names
    return schema


def _silent(key: str, value: Any) -> bool:
    open_or_closed = key == "additionalProperties" and value in (True, False, {})
    return key in _SILENT or open_or_closed or _SILENT_VALUES.get(key, ...) == value


def _terse(schema: Json) -> Json:
    return each_subschema({k: v for k, v in schema.items() if not _silent(k, v)}, _terse)


def _noted(description: Any, lost: Json) -> str:
    note = f"Schema: {json.dumps(_terse(lost), ensure_ascii=False)}" if lost else ""
    return " ".join(str(text) for text in (description, note) if text)


def _words(text: str) -> str:
    """A text without the spacing and quotes in which templates differ."""
    return re.sub(r"\W", "", text)
