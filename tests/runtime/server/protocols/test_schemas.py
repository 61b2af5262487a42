"""Schemas as pydantic and zod write them, and answers that the client has begun, over HTTP."""

import json

import pytest

from tests.runtime.server.conftest import CALLER, HI, PLAIN, TOTAL

EMAIL = {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+$", "maxLength": 9}


def with_optional(rules):
    return TOTAL | {"properties": TOTAL["properties"] | {"extra": rules}}


def format_of(schema, strict=False):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": strict}}


def content(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def test_a_required_call_goes_without_a_pattern_that_cannot_be_enforced(server):
    def ask(strict):
        function = {"name": "mail", "parameters": with_optional(EMAIL), "strict": strict}
        tools = [{"type": "function", "function": function}]
        return server.chat(model=CALLER, tools=tools, tool_choice="required", max_tokens=200)

    call = ask(strict=False).json()["choices"][0]["message"]["tool_calls"][0]
    assert json.loads(call["function"]["arguments"])["total"] in range(100)
    refusal = ask(strict=True)
    assert (refusal.status_code, "turn `strict` off" in refusal.text) == (400, True)


@pytest.mark.parametrize(
    "rules",
    [
        EMAIL,
        {"type": "object", "propertyNames": {"enum": ["a"]}},
        {"type": "array", "uniqueItems": True},
        {"type": "string", "format": "path"},
        {"oneOf": [{"type": "number"}, {"type": "integer"}]},
    ],
)
def test_a_format_is_enforced_as_far_as_it_can_be_unless_it_is_strict(server, rules):
    schema = with_optional(rules)
    answer = content(server.chat(model=PLAIN, response_format=format_of(schema)))
    assert json.loads(answer)["total"] in range(100)
    assert server.chat(model=PLAIN, response_format=format_of(schema, True)).status_code == 400
    assert any(f"not enforced: {keyword}" in server.log for keyword in rules)


@pytest.mark.parametrize(
    "prefill", ["{", '{"to', '{"total":', '{"total":4', '{\n  "total": ', 'Here:\n{"total":']
)
def test_a_schema_goes_on_from_a_prefill(server, prefill):
    messages = [*HI, {"role": "assistant", "content": prefill}]
    rest = content(server.chat(model=PLAIN, messages=messages, response_format=format_of(TOTAL)))
    assert json.loads(prefill.removeprefix("Here:") + rest)["total"] in range(100)


def test_a_prefill_may_start_with_any_property_but_must_fit(server):
    schema = with_optional({"const": "x"})

    def ask(prefill):
        messages = [*HI, {"role": "assistant", "content": prefill}]
        return server.chat(model=PLAIN, messages=messages, response_format=format_of(schema))

    assert list(json.loads('{"extra":' + content(ask('{"extra":')))) == ["extra", "total"]
    refusal = ask('{"age":')
    assert (refusal.status_code, "does not fit the schema" in refusal.text) == (400, True)


@pytest.mark.parametrize(("prefill", "rest"), [("ye", "s"), ("Answer: ", "yes")])
def test_a_grammar_goes_on_from_a_prefill_or_starts_after_it(server, prefill, rest):
    messages = [*HI, {"role": "assistant", "content": prefill}]
    assert content(server.chat(model=PLAIN, messages=messages, grammar='root ::= "yes"')) == rest
