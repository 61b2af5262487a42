"""Schemas as pydantic and zod write them, and assistant prefills, over HTTP."""

import json

import pytest

from tests.runtime.server.conftest import CALLER, HI, PLAIN, TOTAL
from tests.support.servers import payloads

EMAIL = {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+$", "maxLength": 9}


def with_optional(rules):
    return TOTAL | {"properties": TOTAL["properties"] | {"extra": rules}}


def format_of(schema, strict=False):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": strict}}


def content(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def test_an_unenforceable_pattern_is_dropped_unless_the_tool_is_strict(server):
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


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_is_checked_against_the_whole_schema(server, stream):
    def warnings(*numbers):
        schema = {"const": numbers, "uniqueItems": True}
        response = server.chat(model=PLAIN, response_format=format_of(schema), stream=stream)
        return (payloads(response)[-2] if stream else response.json()).get("warnings")

    assert warnings(417, 418) is None
    [warning] = warnings(417, 417)
    assert warning.startswith("the answer breaks its schema's `uniqueItems` at $: [417, 417]")
    assert "417, 417" not in server.log


def test_json_cut_by_a_stop_string_gives_a_warning_but_not_by_max_tokens(server):
    request = {"model": PLAIN, "response_format": format_of(TOTAL)}
    assert "is not valid JSON" in server.chat(**request, stop="}").json()["warnings"][0]
    reply = server.chat(**request, max_tokens=2).json()
    assert (reply["choices"][0]["finish_reason"], "warnings" in reply) == ("length", False)


def test_constrained_arguments_are_checked_against_the_whole_schema(server):
    schema = with_optional({"const": 1}) | {"dependentRequired": {"total": ["absent"]}}
    tools = [{"type": "function", "function": {"name": "sum", "parameters": schema}}]
    choice = {"type": "function", "function": {"name": "sum"}}
    [warning] = server.chat(model=CALLER, tools=tools, tool_choice=choice).json()["warnings"]
    assert warning.startswith("the call of sum breaks its schema's `dependentRequired`")


@pytest.mark.parametrize("schema", [{"type": "object", "properties": {"city": 7}}, "object"])
def test_a_tool_with_no_valid_schema_is_refused_by_name(server, schema):
    function = {"name": "weather", "parameters": schema}
    tool = {"type": "function", "function": function}
    for path, body in {
        "/v1/chat/completions": {"messages": HI, "tools": [tool]},
        "/api/chat": {"messages": HI, "tools": [tool]},
        "/v1/messages": {"messages": HI, "tools": [{"name": "weather", "input_schema": schema}]},
        "/v1/responses": {"input": "Hi", "tools": [{"type": "function", **function}]},
    }.items():
        refusal = server.post(path, **body)
        assert (refusal.status_code, "not valid: in 'weather'" in refusal.text) == (400, True)


def test_a_malformed_keyword_is_refused_even_where_it_is_not_enforced(server):
    refusal = server.chat(response_format=format_of(TOTAL | {"not": {"required": "total"}}))
    assert (refusal.status_code, "$.not.required" in refusal.text) == (400, True)


@pytest.mark.parametrize(
    "prefill", ["{", '{"to', '{"total":', '{"total":4', '{\n  "total": ', 'Here:\n{"total":']
)
def test_a_schema_goes_on_from_a_prefill(server, prefill):
    messages = [*HI, {"role": "assistant", "content": prefill}]
    response = server.chat(model=PLAIN, messages=messages, response_format=format_of(TOTAL))
    rest = content(response)
    assert "warnings" not in response.json()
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
