"""Checking a call's arguments against its tool's schema. The errors are for the model to read."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator, validators
from jsonschema.exceptions import best_match
from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from fireside.runtime.core.errors import FiresideError

Schema = dict[str, Any]
Keyword = Callable[[Any, Any, Any, Schema], Iterator[Any]]

MAX_PROBLEMS = 5
MAX_PROBLEM_CHARACTERS = 300
# Left to itself, jsonschema would download a `$ref`. An empty registry has no way to.
NO_DOWNLOADS: Registry[Any] = Registry()
_SCALARS: list[TypeAdapter[Any]] = [TypeAdapter(kind) for kind in (bool, int, float)]


def check_arguments(name: str, arguments: dict[str, Any], schema: Schema) -> None:
    problems: list[str] = []
    for find in (_unknown_names, _wrong_values):
        # A schema that is broken, or that refers to another file, is left to its own server.
        with suppress(Exception):
            problems += islice(find(arguments, schema), MAX_PROBLEMS)
    if problems:
        raise FiresideError(
            f"{name} was not run: {'; '.join(problems)}", "call it again with correct arguments"
        )


def _unknown_names(arguments: dict[str, Any], root: Schema) -> Iterator[str]:
    """JSON Schema admits any name by default, but a server drops those that it does not know."""

    def walk(value: Any, schemas: list[Any], path: tuple[str | int, ...]) -> Iterator[str]:
        parts = _parts(schemas, root)
        if isinstance(value, list):
            items = [part["items"] for part in parts if "items" in part]
            if not any("prefixItems" in part for part in parts):
                for index, item in enumerate(value):
                    yield from walk(item, items, (*path, index))
        elif isinstance(value, dict):
            listed = [part["properties"] for part in parts if "properties" in part]
            names = list(dict.fromkeys(name for properties in listed for name in properties))
            unknown = [_name((*path, name)) for name in value if name not in names]
            if unknown and listed and not any(map(_admits_others, parts)):
                right = f"the names are {', '.join(names)}" if names else "it takes none"
                yield f"there is no argument {', '.join(unknown)} ({right})"
            for name, item in value.items():
                yield from walk(item, [p[name] for p in listed if name in p], (*path, name))

    return walk(arguments, [root], ())


def _parts(schemas: list[Any], root: Schema) -> list[Schema]:
    """The schemas, and all that they refer to or combine: any of them may describe the value."""
    resolver = NO_DOWNLOADS.resolver_with_root(DRAFT202012.create_resource(root))
    parts: dict[int, Schema] = {}
    waiting = list(schemas)
    while waiting:
        part = waiting.pop(0)
        if not isinstance(part, dict) or id(part) in parts:
            continue
        parts[id(part)] = part
        waiting += [each for key in ("allOf", "anyOf", "oneOf") for each in part.get(key, [])]
        waiting += [part.get("then"), part.get("else"), *part.get("dependentSchemas", {}).values()]
        if "$ref" in part:
            try:
                waiting.append(resolver.lookup(part["$ref"]).contents)
            except Unresolvable:
                waiting.append({"additionalProperties": True})
    return list(parts.values())


def _admits_others(schema: Schema) -> bool:
    keys = ("additionalProperties", "unevaluatedProperties", "patternProperties")
    return any(schema.get(key, False) is not False for key in keys)


def _wrong_values(arguments: dict[str, Any], schema: Schema) -> Iterator[str]:
    strict = validators.validator_for(schema, Draft202012Validator)
    # Another draft's spelling would be misread: `"exclusiveMinimum": true` as a bound of 1.
    strict.check_schema(schema, format_checker=None)
    if strict(schema, registry=NO_DOWNLOADS).is_valid(arguments):
        return
    keywords = {key: _coercing(strict.VALIDATORS[key]) for key in ("type", "enum")}
    # A coerced value may fit two alternatives, and a Python set takes a list with repeats.
    keywords |= {"oneOf": strict.VALIDATORS["anyOf"], "uniqueItems": lambda *_: iter(())}
    # With `$schema`, a reference to the root would go back to the strict rules.
    schema = {key: value for key, value in schema.items() if key != "$schema"}
    lenient = validators.extend(strict, keywords)(schema, registry=NO_DOWNLOADS)
    for error in lenient.iter_errors(arguments):
        # `_unknown_names` has said it, with the right names.
        if error.validator == "additionalProperties" and _lists_all_names(error.schema):
            continue
        error = best_match([error])
        where = f"{_name(tuple(error.absolute_path))}: " if error.absolute_path else ""
        # The rule that was broken comes after the value, which may be long.
        yield where + error.message[-MAX_PROBLEM_CHARACTERS:]


def _lists_all_names(schema: Schema) -> bool:
    return "properties" in schema and not _admits_others(schema)


def _coercing(keyword: Keyword) -> Keyword:
    def check(validator: Any, rule: Any, value: Any, schema: Schema) -> Iterator[Any]:
        if all(list(keyword(validator, rule, each, schema)) for each in _readings(value)):
            yield from keyword(validator, rule, value, schema)

    return check


def _readings(value: Any) -> Iterator[Any]:
    """What Python's MCP servers, ours among them, may take a value for: "7" for 7, and so on."""
    yield value
    for scalar in _SCALARS:
        with suppress(ValidationError):
            yield scalar.validate_python(value)
    if isinstance(value, str):
        with suppress(ValueError):
            yield from_json(value)


def _name(path: tuple[str | int, ...]) -> str:
    return f"`{'.'.join(map(str, path))}`"
