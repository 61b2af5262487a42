"""A schema loses the rules that llguidance cannot enforce, and no others."""

import json

import pytest
from llguidance import LLMatcher

from fireside.templates.conversation import Tool
from fireside.templates.prompt import Grammar
from tests.templates.helpers import QWEN, ask, template

TEXT = {"type": "string", "maxLength": 9}
LIST = {"type": "array", "items": TEXT, "minItems": 1}
NUMBERS = [{"type": "number"}, {"type": "integer"}]
APART = [{"type": "number"}, TEXT]
MANY = TEXT | {"enum": [f"v{n}" for n in range(1000)]}


def within(schema):
    return {
        "type": "object",
        "properties": {"format": {"$ref": "#/$defs/A"}},
        "$defs": {"A": schema},
    }


def prompt_for(schema, strict=False):
    return template(QWEN).render(ask(), Grammar("schema", json.dumps(schema), strict))


@pytest.mark.parametrize(
    ("given", "kept"),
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
        ({"oneOf": APART}, {"anyOf": APART}),
        ({"anyOf": [{"not": {}}, TEXT]}, {"anyOf": [TEXT]}),
        (
            {"patternProperties": {"^(?!x)": TEXT}, "additionalProperties": False},
            {},
        ),
    ],
)
def test_only_what_cannot_be_enforced_is_left_out(given, kept):
    prompt = prompt_for(within(given))
    assert json.loads(prompt.grammar.source) == within(kept)
    assert not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(prompt.grammar.source))
    assert json.loads(prompt_for(within(given), strict=True).grammar.source) == within(given)


@pytest.mark.parametrize("wrong", [{"type": "text"}, {"pattern": "("}, {"$ref": "#/nowhere"}])
def test_a_mistake_stays_in_a_format_to_be_reported_and_is_forgiven_in_a_tool(wrong):
    assert json.loads(prompt_for(within(wrong)).grammar.source) == within(wrong)
    tools = [Tool("f", "", within(wrong))]
    grammar = template(QWEN).render(ask(tools=tools, tool_choice="required")).grammar
    assert json.dumps(wrong)[1:-1] not in grammar.source


def test_a_reference_into_a_branch_still_finds_it():
    keys = {"a": {"oneOf": APART}, "b": {"$ref": "#/properties/a/oneOf/0"}}
    source = prompt_for({"type": "object", "properties": keys}).grammar.source
    assert not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(source))
