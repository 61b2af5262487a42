"""Check a call's arguments against its tool's schema. The errors are for the model to read."""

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
# By default jsonschema downloads a remote `$ref`. An empty registry cannot.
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
    """Report names that the schema lacks. JSON Schema allows them, but servers drop them."""

    def walk(value: Any, schemas: list[Any], path: tuple[str | int, ...]) -> Iterator[str]:
        parts = _expand_schemas(schemas, root)
        if isinstance(value, list):
            items = [part["items"] for part in parts if "items" in part]
            if not any("prefixItems" in part for part in parts):
                for index, item in enumerate(value):
                    yield from walk(item, items, (*path, index))
        elif isinstance(value, dict):
            listed = [part["properties"] for part in parts if "properties" in part]
            names = list(dict.fromkeys(name for properties in listed for name in properties))
            unknown = [_format_path((*path, name)) for name in value if name not in names]
            if unknown and listed and not any(map(_allows_other_names, parts)):
                valid_names = f"the names are {', '.join(names)}" if names else "it takes none"
                yield f"there is no argument {', '.join(unknown)} ({valid_names})"
            for name, item in value.items():
                yield from walk(item, [p[name] for p in listed if name in p], (*path, name))

    return walk(arguments, [root], ())


def _expand_schemas(schemas: list[Any], root: Schema) -> list[Schema]:
    """List the schemas and all that they refer to or combine, since any may describe a value."""
    resolver = NO_DOWNLOADS.resolver_with_root(DRAFT202012.create_resource(root))
    parts: dict[int, Schema] = {}
    queue = list(schemas)
    while queue:
        part = queue.pop(0)
        if not isinstance(part, dict) or id(part) in parts:
            continue
        parts[id(part)] = part
        queue += [each for key in ("allOf", "anyOf", "oneOf") for each in part.get(key, [])]
        queue += [part.get("then"), part.get("else"), *part.get("dependentSchemas", {}).values()]
        if "$ref" in part:
            try:
                queue.append(resolver.lookup(part["$ref"]).contents)
            except Unresolvable:
                queue.append({"additionalProperties": True})
    return list(parts.values())


def _allows_other_names(schema: Schema) -> bool:
    keys = ("additionalProperties", "unevaluatedProperties", "patternProperties")
    return any(schema.get(key, False) is not False for key in keys)


def _wrong_values(arguments: dict[str, Any], schema: Schema) -> Iterator[str]:
    """Report values that break the schema even after the coercions that servers apply."""
    strict = validators.validator_for(schema, Draft202012Validator)
    # Another draft's spelling would be misread: `"exclusiveMinimum": true` as a bound of 1.
    strict.check_schema(schema, format_checker=None)
    if strict(schema, registry=NO_DOWNLOADS).is_valid(arguments):
        return
    keywords = {key: _with_coercion(strict.VALIDATORS[key]) for key in ("type", "enum")}
    # A coerced value may fit two alternatives, and a Python set takes a list with repeats.
    keywords |= {"oneOf": strict.VALIDATORS["anyOf"], "uniqueItems": lambda *_: iter(())}
    # With `$schema`, a reference to the root would go back to the strict rules.
    schema = {key: value for key, value in schema.items() if key != "$schema"}
    lenient = validators.extend(strict, keywords)(schema, registry=NO_DOWNLOADS)
    for error in lenient.iter_errors(arguments):
        # `_unknown_names` has reported this, with the right names.
        if error.validator == "additionalProperties" and _lists_all_names(error.schema):
            continue
        error = best_match([error])
        location = f"{_format_path(tuple(error.absolute_path))}: " if error.absolute_path else ""
        # The rule that was broken comes after the value, which may be long.
        yield location + error.message[-MAX_PROBLEM_CHARACTERS:]


def _lists_all_names(schema: Schema) -> bool:
    return "properties" in schema and not _allows_other_names(schema)


def _with_coercion(keyword: Keyword) -> Keyword:
    """Wrap a keyword's validator so that it passes if any coercion of the value does."""

    def check(validator: Any, rule: Any, value: Any, schema: Schema) -> Iterator[Any]:
        if all(list(keyword(validator, rule, each, schema)) for each in _coercions(value)):
            yield from keyword(validator, rule, value, schema)

    return check


def _coercions(value: Any) -> Iterator[Any]:
    """Yield the values that Python's MCP servers may coerce `value` to, as "7" to 7."""
    yield value
    for scalar in _SCALARS:
        with suppress(ValidationError):
            yield scalar.validate_python(value)
    if isinstance(value, str):
        with suppress(ValueError):
            yield from_json(value)


def _format_path(path: tuple[str | int, ...]) -> str:
    return f"`{'.'.join(map(str, path))}`"
