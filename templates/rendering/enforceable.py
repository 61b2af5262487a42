"""Takes out of a JSON schema the rules that llguidance cannot enforce, and keeps the rest."""

import json
import re
from functools import lru_cache
from typing import Any

import msgspec
from llguidance import LLMatcher
from msgspec.structs import replace

from fireside.templates.parsing.schema import Json, detached, each_subschema, target_of
from fireside.templates.prompt import MAX_GRAMMAR, Grammar
from fireside.templates.sandbox.limits import OverLimitError, budget, limited

# Compiling can take quadratic time, so nothing longer is tried here. The engine has guards for it.
LONGEST_TRIAL = 4096
# Keywords that bind nothing, or that llguidance always takes. `$ref` is checked apart.
_UNTRIED = {"title", "description", "default", "examples", "$defs", "definitions", "$ref"}
# How llguidance words a sound rule that it lacks, as against a malformed one.
_LACKING = re.compile(
    "Unimplemented keys|Unknown format|(not|only) supported|not disjoint|too many digits"
    "|Failed to generate|regex parse error(?!.*error: un(closed|opened))",
    re.DOTALL,
)
_INTO_BRANCH = re.compile(r'"\$ref": "#[^"]*/(one|any)Of/')
# Rules that every value meets.
_EMPTY = {"uniqueItems": False, "propertyNames": {"type": "string"}}


def loosened(grammar: Grammar) -> Grammar:
    """`enforceable`, for the grammar of an answer."""
    if grammar.kind != "schema" or grammar.strict or len(grammar.source) > MAX_GRAMMAR:
        return grammar
    try:
        given = msgspec.json.decode(grammar.source, type=Json)
        with limited():
            schema = enforceable(given, forgiving=False)
    except (msgspec.DecodeError, RecursionError, OverLimitError):
        # The engine tells what is wrong with it.
        return grammar
    return replace(grammar, source=msgspec.json.encode(schema).decode())


def enforceable(schema: Json, forgiving: bool) -> Json:
    """The schema without those rules. The finished reply is checked against them instead.

    A malformed rule stays, for the engine to report, unless `forgiving`. Tools are forgiven, since
    their schemas are seldom the user's to correct.
    """
    # Branches are about to be renamed or dropped, so nothing may go on pointing into them.
    if _INTO_BRANCH.search(json.dumps(schema)):
        schema = detached(schema, schema)

    def loosen(node: Json) -> Json:
        budget.get().step()
        node = {k: v for k, v in node.items() if k != "$schema" and _EMPTY.get(k, ...) != v}
        # zod spells an absent value as a branch that nothing fits.
        if isinstance(node.get("anyOf"), list):
            node["anyOf"] = [branch for branch in node["anyOf"] if branch != {"not": {}}]
        if "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")
        dropped = _unenforceable(node, forgiving)
        if forgiving and "$ref" in node and target_of(node["$ref"], schema) is None:
            dropped.add("$ref")
        if "patternProperties" in dropped:
            # It would now forbid the very keys that the patterns allowed.
            dropped.add("additionalProperties")
        return each_subschema({k: v for k, v in node.items() if k not in dropped}, loosen)

    return loosen(schema)


def _unenforceable(node: Json, forgiving: bool) -> set[str]:
    """The keywords that llguidance refuses, tried without the schemas inside them."""
    rules = each_subschema({k: v for k, v in node.items() if k not in _UNTRIED}, lambda _: {})
    # A long list of names or values must not keep the other rules from their trial.
    rules = {k: v for k, v in rules.items() if len(json.dumps(v)) <= LONGEST_TRIAL // 3}
    if not _problem(json.dumps(rules)):
        return set()
    kept: dict[str, Any] = {}
    dropped = set()
    # Of two rules that do not go together, the one that shapes the value stays.
    for key in sorted(rules, key=lambda key: key not in ("type", "properties", "required")):
        budget.get().step()
        problem = _problem(json.dumps(kept | {key: rules[key]}))
        if not problem:
            kept[key] = rules[key]
        elif forgiving or _LACKING.search(problem):
            dropped.add(key)
    return dropped


def _problem(source: str) -> str:
    return _tried(source) if len(source) <= LONGEST_TRIAL else ""


@lru_cache(4096)
def _tried(source: str) -> str:
    try:
        return LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(source))
    except ValueError as error:
        return str(error)
