"""A schema loses the keywords that llguidance cannot enforce, and no others."""

import json

import pytest
from llguidance import LLMatcher

from fireside.templates.conversation import Tool
from fireside.templates.prompt import Grammar
from tests.templates.helpers import QWEN, ask, template

TEXT = {"type": "string", "maxLength": 9}
LIST = {"type": "array", "items": TEXT, "minItems": 1}
NUMBERS = [{"type": "number"}, {"type": "integer"}]
DISJOINT = [{"type": "number"}, TEXT]
MANY = TEXT | {"enum": [f"v{n}" for n in range(1000)]}


def nest(schema):
    return {
        "type": "object",
        "properties": {"format": {"$ref": "#/$defs/A"}},
        "$defs": {"A": schema},
    }


def prompt_for(schema, strict=False):
    return template(QWEN).render(ask(), Grammar("schema", json.dumps(schema), strict))


@pytest.mark.parametrize(
    ("schema", "kept"),
    [
        (TEXT | {"pattern": "^a+$"}, TEXT | {"pattern": "^a+$"}),
        (TEXT | {"pattern": r"^(?!\.)[a-z.]+$"}, TEXT),
        (TEXT | {"pattern": r"^(a)\1$"}, TEXT),
        ({"type": "string", "format": "date"}, {"type": "string", "format": "date"}),
        (TEXT | {"format": "path"}, TEXT),
        (MANY | {"format": "uuid4"}, MANY),
        (TEXT | {"not": {"const": "a"}}, TEXT),
        (LIST | {"uniqueItems": True}, LIST),
        (LIST | {"uniqueItems": False}, LIST),
        (LIST | {"items": TEXT | {"format": "path"}}, LIST),
        ({"type": "object", "propertyNames": TEXT}, {"type": "object"}),
        ({"type": "object", "propertyNames": {"type": "string"}}, {"type": "object"}),
        ({"oneOf": NUMBERS}, {"anyOf": NUMBERS}),
        ({"oneOf": DISJOINT}, {"anyOf": DISJOINT}),
        ({"anyOf": [{"not": {}}, TEXT]}, {"anyOf": [TEXT]}),
        (
            {"patternProperties": {"^(?!x)": TEXT}, "additionalProperties": False},
            {},
        ),
    ],
)
def test_only_what_cannot_be_enforced_is_left_out(schema, kept):
    prompt = prompt_for(nest(schema))
    assert json.loads(prompt.grammar.source) == nest(kept)
    assert not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(prompt.grammar.source))
    assert json.loads(prompt_for(nest(schema), strict=True).grammar.source) == nest(schema)


@pytest.mark.parametrize("wrong", [{"type": "text"}, {"pattern": "("}, {"$ref": "#/nowhere"}])
def test_a_malformed_keyword_is_kept_in_a_format_and_dropped_from_a_tool(wrong):
    assert json.loads(prompt_for(nest(wrong)).grammar.source) == nest(wrong)
    tools = [Tool("f", "", nest(wrong))]
    grammar = template(QWEN).render(ask(tools=tools, tool_choice="required")).grammar
    assert json.dumps(wrong)[1:-1] not in grammar.source


def test_a_reference_into_a_union_still_resolves():
    keys = {"a": {"oneOf": DISJOINT}, "b": {"$ref": "#/properties/a/oneOf/0"}}
    source = prompt_for({"type": "object", "properties": keys}).grammar.source
    assert not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(source))
