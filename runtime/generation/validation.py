"""Validate JSON text against a schema. `conformance` runs this in a child process."""

import json
from collections.abc import Iterator
from datetime import datetime
from fractions import Fraction
from functools import lru_cache
from typing import Any

import jsonschema
import regex
from jsonschema.exceptions import ValidationError, best_match
from referencing import Registry

PATTERN_TIMEOUT_S = 1
MAX_MESSAGE_CHARACTERS = 300


def first_violation(text: bytes, subject: str, schema: str) -> str | None:
    """Describe, in a sentence about `subject`, how `text` breaks the schema, if it does."""
    try:
        value = json.loads(text)
    except ValueError as error:
        return f"{subject} is not valid JSON: {error}"
    try:
        violation = best_match(_validator(schema).iter_errors(value))
    except Exception as error:
        # jsonschema raises whatever a malformed schema leads it to.
        cause = str(error).partition("\n")[0][:MAX_MESSAGE_CHARACTERS]
        return f"{subject} could not be checked against its schema: {cause}"
    if violation is None:
        return None
    # The rule comes after the value, which may be long.
    rule = violation.message[-MAX_MESSAGE_CHARACTERS:]
    return f"{subject} breaks its schema's `{violation.validator}` at {violation.json_path}: {rule}"


@lru_cache(32)
def _validator(source: str) -> Any:
    schema = json.loads(source)
    # `$schema` is often wrong, so use the latest draft under which the schema is valid.
    schema.pop("$schema", None)
    latest = jsonschema.Draft202012Validator
    drafts = [latest, jsonschema.Draft7Validator, jsonschema.Draft4Validator]
    draft = next((each for each in drafts if each(each.META_SCHEMA).is_valid(schema)), latest)
    keywords = {
        "dependencies": jsonschema.Draft7Validator.VALIDATORS["dependencies"],
        "multipleOf": _multiple_of,
        "pattern": _pattern,
    }
    formats = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
    formats.checks("date-time", ValueError)(_is_date_time)
    # An empty registry cannot download a `$ref`.
    return jsonschema.validators.extend(draft, keywords)(
        schema, format_checker=formats, registry=Registry()
    )


def _is_date_time(value: object) -> bool:
    return not isinstance(value, str) or datetime.fromisoformat(value.upper()).tzinfo is not None


def _multiple_of(validator: Any, step: float, value: Any, schema: object) -> Iterator[Exception]:
    """Check `multipleOf` in decimal, since 19.99 is not a multiple of 0.01 in binary."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _pattern(validator: Any, pattern: str, value: Any, schema: object) -> Iterator[Exception]:
    r"""Check `pattern` with `regex`, for its timeout and JavaScript's \p{L} and (?<name>...)."""
    if isinstance(value, str) and not regex.search(pattern, value, timeout=PATTERN_TIMEOUT_S):
        yield ValidationError(f"{value!r} does not match {pattern!r}")
