"""Drops from a JSON schema the keywords that llguidance cannot enforce, and keeps the rest."""

import json
import re
from functools import lru_cache
from typing import Any

import msgspec
from llguidance import LLMatcher
from msgspec.structs import replace

from fireside.templates.parsing.schema import Json, extract_subschema, follow_ref, map_subschemas
from fireside.templates.prompt import MAX_GRAMMAR_CHARS, Grammar
from fireside.templates.sandbox.limits import BudgetExceededError, budget, enforce_limits

# Compiling can take quadratic time, so nothing longer is compiled here. The engine has its own
# limits for long schemas.
MAX_COMPILE_CHARS = 4096
# Keywords that constrain nothing, or that llguidance always accepts. `$ref` is checked separately.
_ALWAYS_SUPPORTED = {"title", "description", "default", "examples", "$defs", "definitions", "$ref"}
# llguidance's messages for a valid keyword that it does not support, as opposed to a malformed one.
_UNSUPPORTED_ERROR = re.compile(
    "Unimplemented keys|Unknown format|(not|only) supported|not disjoint|too many digits"
    "|Failed to generate|regex parse error(?!.*error: un(closed|opened))",
    re.DOTALL,
)
_REF_INTO_UNION = re.compile(r'"\$ref": "#[^"]*/(one|any)Of/')
# Keyword values that every instance satisfies.
_NO_OP_VALUES = {"uniqueItems": False, "propertyNames": {"type": "string"}}


def relax_grammar(grammar: Grammar) -> Grammar:
    """Apply `relax_schema` to an answer's grammar, unless it is strict or is not a schema."""
    if grammar.kind != "schema" or grammar.strict or len(grammar.source) > MAX_GRAMMAR_CHARS:
        return grammar
    try:
        original = msgspec.json.decode(grammar.source, type=Json)
        with enforce_limits():
            schema = relax_schema(original, drop_malformed=False)
    except (msgspec.DecodeError, RecursionError, BudgetExceededError):
        # The engine reports what is wrong with the schema.
        return grammar
    return replace(grammar, source=msgspec.json.encode(schema).decode())


def relax_schema(schema: Json, drop_malformed: bool) -> Json:
    """Copy a schema without its unsupported keywords. The finished reply is checked for those.

    A malformed keyword stays for the engine to report, unless `drop_malformed`. That is for tools,
    whose schemas the user can seldom correct.
    """
    # Branches are about to be renamed or dropped, so nothing may go on pointing into them.
    if _REF_INTO_UNION.search(json.dumps(schema)):
        schema = extract_subschema(schema, schema)

    def relax(node: Json) -> Json:
        budget.get().step()
        node = {k: v for k, v in node.items() if k != "$schema" and _NO_OP_VALUES.get(k, ...) != v}
        # zod spells an absent value as a branch that nothing fits.
        if isinstance(node.get("anyOf"), list):
            node["anyOf"] = [branch for branch in node["anyOf"] if branch != {"not": {}}]
        if "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")
        dropped = _unsupported_keywords(node, drop_malformed)
        if drop_malformed and "$ref" in node and follow_ref(node["$ref"], schema) is None:
            dropped.add("$ref")
        if "patternProperties" in dropped:
            # Without the patterns, this would forbid the very keys that they allowed.
            dropped.add("additionalProperties")
        return map_subschemas({k: v for k, v in node.items() if k not in dropped}, relax)

    return relax(schema)


def _unsupported_keywords(node: Json, drop_malformed: bool) -> set[str]:
    """The keywords of one node that llguidance rejects, compiled with empty subschemas."""
    keywords = map_subschemas(
        {k: v for k, v in node.items() if k not in _ALWAYS_SUPPORTED}, lambda _: {}
    )
    # Skip long lists of names or values, or the node would be too long to check at all.
    keywords = {k: v for k, v in keywords.items() if len(json.dumps(v)) <= MAX_COMPILE_CHARS // 3}
    if not _compile_error(json.dumps(keywords)):
        return set()
    kept: dict[str, Any] = {}
    dropped = set()
    # Of two keywords that conflict, keep the one that gives the value its structure.
    for key in sorted(keywords, key=lambda key: key not in ("type", "properties", "required")):
        budget.get().step()
        error = _compile_error(json.dumps(kept | {key: keywords[key]}))
        if not error:
            kept[key] = keywords[key]
        elif drop_malformed or _UNSUPPORTED_ERROR.search(error):
            dropped.add(key)
    return dropped


def _compile_error(source: str) -> str:
    return _compile_error_cached(source) if len(source) <= MAX_COMPILE_CHARS else ""


@lru_cache(4096)
def _compile_error_cached(source: str) -> str:
    try:
        return LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(source))
    except ValueError as error:
        return str(error)
