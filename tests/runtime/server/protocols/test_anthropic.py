import itertools
import json

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.runtime.server.conftest import (
    CALLER,
    EXPECTED_CALLS,
    FUNCTIONS,
    HI,
    PLAIN,
    THINKER,
    TOTAL,
)
from tests.support.servers import payloads

TOOLS = [{"name": f["name"], "input_schema": f["parameters"]} for f in FUNCTIONS]
THINK = {"type": "enabled", "budget_tokens": 100}


@pytest.fixture
def ask(anthropic_client):
    """A message, which must be the same when the SDK gathers it from a stream."""

    def blocks(message):
        kept = {"type", "text", "thinking", "name", "input"}
        return [block.model_dump(include=kept) for block in message.content], message.stop_reason

    def create(**request):
        request = {"model": THINKER, "messages": HI, "max_tokens": 300} | request
        whole = anthropic_client.messages.create(**request)
        Message.model_validate(whole.to_dict())
        with anthropic_client.messages.stream(**request) as stream:
            assert blocks(stream.get_final_message()) == blocks(whole)
        return whole

    return create


def test_thinking_is_off_unless_requested(ask):
    assert [block.text for block in ask().content] == ["Seven in all"]
    thought, answer = ask(thinking=THINK).content
    assert (thought.thinking, answer.text) == ("add up", "Seven in all")


def test_stop_reasons(ask):
    assert ask().stop_reason == "end_turn"
    assert ask(max_tokens=1).stop_reason == "max_tokens"
    stopped = ask(stop_sequences=[" all"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " all")


def test_events_have_the_documented_order_and_fields(server):
    events = payloads(
        server.post("/v1/messages?beta=true", messages=HI, thinking=THINK, stream=True)
    )
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    kinds = [kind for kind, _ in itertools.groupby(event["type"] for event in events)]
    assert kinds == ["message_start", *block, *block, "message_delta", "message_stop"]


def test_a_tool_loop(ask):
    request = {"model": CALLER, "tools": TOOLS, "system": [{"type": "text", "text": "Help"}]}
    message = ask(**request)
    text, *calls = message.content
    assert (text.text, message.stop_reason) == ("Checking.", "tool_use")
    assert [(call.name, call.input) for call in calls] == EXPECTED_CALLS
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "18 C"} for c in calls]
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results},
    ]
    assert ask(messages=HI + turns, **request).content[0].text == "Sunny"


def test_a_tool_result_renders_its_error_flag_and_tool_references(server):
    def tokens(**result):
        use = {"type": "tool_use", "id": "a", "name": "time", "input": {}}
        turns = [
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", **result}]},
        ]
        count = server.post("/v1/messages/count_tokens", model=CALLER, messages=HI + turns)
        return count.json()["input_tokens"]

    assert tokens(content="No zone", is_error=True) == tokens(content="Error:\nNo zone")
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    assert tokens(content=found) == tokens(content="You can now call weather.")


def test_a_tool_that_is_loaded_later_leaves_the_others_cached(ask):
    long = TOOLS[0] | {"description": "Tells the weather. " * 50}
    ask(model=CALLER, tools=[long])
    late = TOOLS[1] | {"defer_loading": True}
    assert ask(model=CALLER, tools=[late, long]).usage.cache_read_input_tokens > 950


def test_a_named_tool_and_a_schema_are_enforced(ask):
    choice = {"type": "tool", "name": "time", "disable_parallel_tool_use": True}
    greedy = {"extra_body": {"temperature": 0}}
    assert ask(model=PLAIN, tools=TOOLS, tool_choice=choice, **greedy).content[-1].name == "time"
    message = ask(output_config={"format": {"type": "json_schema", "schema": TOTAL}}, **greedy)
    assert json.loads(message.content[0].text).keys() == {"total"}


def test_a_truncated_call_is_marked_as_invalid_json(anthropic_client):
    message = anthropic_client.messages.create(model=CALLER, messages=HI, tools=TOOLS, max_tokens=3)
    assert message.stop_reason == "max_tokens"
    assert message.content[-1].input == {"INVALID_JSON": '{"city": "Os'}


def test_the_billing_header_is_dropped_and_count_tokens_agrees(anthropic_client):
    def request(stamp):
        texts = [f"x-anthropic-billing-header: cch={stamp};", "A long system prompt. " * 10]
        system = [{"type": "text", "text": text} for text in texts]
        return {"model": PLAIN, "system": system, "messages": HI}

    anthropic_client.messages.create(**request("1"), max_tokens=5)
    usage = anthropic_client.messages.create(**request("22222"), max_tokens=5).usage
    count = anthropic_client.messages.count_tokens(**request("333")).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == count
    assert usage.cache_read_input_tokens > 220


def test_errors_have_anthropics_shape(ask):
    with pytest.raises(anthropic.NotFoundError) as raised:
        ask(model="claude")
    assert raised.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(system="x" * 5000)
