import itertools
import json

import openai
import pytest

from fireside.runtime.server.protocols.openai.tools import RequestTools
from tests.runtime.server.conftest import (
    CALLER,
    EXPECTED_CALLS,
    FUNCTIONS,
    HI,
    PLAIN,
    THINKER,
    TOTAL,
    store,
)
from tests.support.servers import payloads

TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
# The kinds of tool that Codex sends.
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /(?s:.*)/'}
PATCH = {"type": "custom", "name": "patch", "description": "Edit files", "format": GRAMMAR}
CLOCKS = {"type": "namespace", "name": "clocks", "description": "All zones", "tools": TOOLS[1:]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}


@pytest.fixture(scope="module")
def agent(shared_home):
    script = [
        '<tool_call>{"name": "patch", "arguments": {"input": "*** Begin',
        '\\n+a\n+b"}}</tool_call>',
        '<tool_call>{"name": "clocks__time", "arguments": {"zone": "CET"}}</tool_call>',
        '<tool_call>{"name": "tool_search", "arguments": {"query": "rain"}}</tool_call>',
    ]
    return store(shared_home, "test/agent", script, tags=[], cues={"call: weather": ["Found"]})


def test_a_whole_response_has_a_reasoning_item_and_a_message(openai_client):
    response = openai_client.responses.create(model=THINKER, input="Hi")
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert response.output[0].content[0].text == "add up"
    assert (response.output_text, response.status) == ("Seven in all", "completed")
    assert response.usage.output_tokens_details.reasoning_tokens >= 2


def test_events_come_in_the_documented_order(openai_client):
    events = list(openai_client.responses.create(model=THINKER, input="Hi", stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))

    def item(text):
        inside = [f"{text}.delta", f"{text}.done", "content_part.done"]
        return ["output_item.added", "content_part.added", *inside, "output_item.done"]

    kinds = [
        kind.removeprefix("response.") for kind, _ in itertools.groupby(e.type for e in events)
    ]
    items = [*item("reasoning_text"), *item("output_text")]
    assert kinds == ["created", "in_progress", *items, "completed"]


def test_a_streamed_tool_loop_skips_hosted_tools(openai_client):
    request = {"model": CALLER, "instructions": "Help", "tools": [*TOOLS, {"type": "web_search"}]}
    history = [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]
    with openai_client.responses.stream(input=history, **request) as stream:
        response = stream.get_final_response()
    message, *calls = response.output
    assert message.content[0].text == "Checking."
    assert [(call.name, json.loads(call.arguments)) for call in calls] == EXPECTED_CALLS

    history += [item.model_dump(warnings=False) for item in response.output]
    history += [
        {"type": "function_call_output", "call_id": c.call_id, "output": "18"} for c in calls
    ]
    assert openai_client.responses.create(input=history, **request).output_text == "Sunny"


def test_custom_namespaced_and_searched_tools_make_a_loop(openai_client, agent):
    request = {"model": agent, "tools": [PATCH, SEARCH]}
    history = [{"type": "additional_tools", "role": "developer", "tools": [CLOCKS]}, *HI]
    events = list(openai_client.responses.create(input=history, stream=True, **request))
    patch, time, search = output = events[-1].response.output
    assert (patch.type, patch.input) == ("custom_tool_call", "*** Begin\n+a\n+b")
    deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == patch.input
    assert (time.type, time.namespace, time.name) == ("function_call", "clocks", "time")
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "rain"})

    history += [item.to_dict() for item in output] + [
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done"},
        {"type": "function_call_output", "call_id": time.call_id, "output": "Noon"},
        {"type": "tool_search_output", "call_id": search.call_id, "tools": TOOLS[:1]},
    ]
    assert openai_client.responses.create(input=history, **request).output_text == "Found"


def test_the_model_is_told_a_custom_tools_grammar_and_a_namespaces_purpose():
    request_tools = RequestTools()
    assert request_tools.add([PATCH, CLOCKS, CLOCKS])[:2] == list(request_tools.tools)
    patch, time = request_tools.tools.values()
    assert GRAMMAR["definition"] in patch.parameters["properties"]["input"]["description"]
    assert "All zones" in time.description


def test_a_custom_call_can_be_forced_and_is_sent_raw_when_truncated(openai_client, agent):
    request = {"model": agent, "input": "Hi", "tools": [*TOOLS, PATCH]}
    [cut] = openai_client.responses.create(max_output_tokens=1, **request).output
    assert cut.input == '{"input": "*** Begin'
    choice = {"type": "custom", "name": "patch"}
    forced = openai_client.responses.create(tool_choice=choice, max_output_tokens=200, **request)
    assert [item.type for item in forced.output] == ["custom_tool_call"]


def test_two_tools_cannot_share_a_name(openai_client):
    with pytest.raises(openai.BadRequestError, match="the same name: 'clocks__time'"):
        tools = [CLOCKS, PATCH | {"name": "clocks__time"}]
        openai_client.responses.create(model=PLAIN, input="Hi", tools=tools)


def test_a_long_prefill_sends_progress_events(openai_client):
    events = openai_client.responses.create(model=PLAIN, input="long " * 780, stream=True)
    assert [event.type for event in events].count("response.in_progress") > 1


def test_a_truncated_call_is_incomplete(openai_client):
    response = openai_client.responses.create(
        model=CALLER, input="Hi", tools=TOOLS, max_output_tokens=3
    )
    assert response.status == response.output[-1].status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"


def test_structured_output_works_with_thinking_off(openai_client):
    text = {"format": {"type": "json_schema", "name": "sum", "schema": TOTAL}}
    response = openai_client.responses.create(
        model=THINKER, input="Hi", text=text, reasoning={"effort": "none"}
    )
    assert [item.type for item in response.output] == ["message"]
    assert json.loads(response.output_text).keys() == {"total"}


def test_logprobs(openai_client):
    response = openai_client.responses.create(model=PLAIN, input="Hi", top_logprobs=1)
    assert [t.token for t in response.output[0].content[0].logprobs] == ["One", " two", " three"]


def test_a_summary_holds_the_reasoning_and_is_streamed_once(openai_client):
    request = {"model": THINKER, "input": "Hi", "reasoning": {"summary": "auto"}}
    with openai_client.responses.stream(**request) as stream:
        events = list(stream)
    kinds = [kind for kind, _ in itertools.groupby(e.type for e in events if "reasoning" in e.type)]
    steps = ["part.added", "text.delta", "text.done", "part.done"]
    assert kinds == [f"response.reasoning_summary_{step}" for step in steps]
    assert "".join(event.delta for event in events if event.type == kinds[1]) == "add up"
    for response in (events[-1].response, openai_client.responses.create(**request)):
        thought = response.output[0]
        assert [part.text for part in thought.summary + thought.content] == ["add up", "add up"]


def test_ignored_input_is_named_in_the_warnings(server):
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": "gAAAAAB"}
    request = {"model": PLAIN, "input": [*HI, sealed, *HI], "text": {"verbosity": "low"}}
    request["tools"] = [PATCH, {"type": "web_search"}]
    whole = server.post("/v1/responses", **request).json()
    streamed = payloads(server.post("/v1/responses", **request, stream=True))[-1]["response"]
    assert whole["warnings"] == streamed["warnings"]
    for left_out in ["text.verbosity", "encrypted", "grammar of the tool 'patch'", "web_search"]:
        assert sum(left_out in warning for warning in whole["warnings"]) == 1, left_out
    plain = server.post("/v1/responses", model=PLAIN, input="Hi", text={"verbosity": "medium"})
    assert "warnings" not in plain.json()


@pytest.mark.parametrize(
    "field",
    [
        {"conversation": "conv_1"},
        {"prompt": {"id": "pmpt_1"}},
        {"background": True},
        {"max_tool_calls": 1},
        {"context_management": [{"type": "compaction"}]},
        {"response_format": {"type": "json_object"}},
        {"n": 2},
        {"truncation": "middle"},
        {"mirostat": 2},
    ],
    ids=lambda field: next(iter(field)),
)
def test_a_field_that_would_change_the_answer_is_refused_by_name(server, field):
    refusal = server.post("/v1/responses", model=PLAIN, input="Hi", **field)
    assert (refusal.status_code, next(iter(field)) in refusal.text) == (400, True)


@pytest.mark.parametrize("field", [{"max_tokens": 2}, {"stop": " three"}], ids=str)
def test_limits_are_obeyed_as_chat_completions_spell_them(openai_client, field):
    response = openai_client.responses.create(model=PLAIN, input="Hi", extra_body=field)
    assert response.output_text == "One two"
