import itertools
import json

import openai
import pytest

from tests.runtime.server.conftest import CALLER, EXPECTED_CALLS, FUNCTIONS, PLAIN, THINKER, TOTAL

TOOLS = [{"type": "function", **function} for function in FUNCTIONS]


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


def test_a_streamed_tool_loop_skips_hosted_tools(openai_client, server):
    request = {"model": CALLER, "instructions": "Help", "tools": [*TOOLS, {"type": "web_search"}]}
    history = [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]
    with openai_client.responses.stream(input=history, **request) as stream:
        response = stream.get_final_response()
    message, *calls = response.output
    assert message.content[0].text == "Checking."
    assert [(call.name, json.loads(call.arguments)) for call in calls] == EXPECTED_CALLS
    assert "skipped a tool of type 'web_search'" in server.log

    history += [item.model_dump(warnings=False) for item in response.output]
    history += [
        {"type": "function_call_output", "call_id": c.call_id, "output": "18"} for c in calls
    ]
    assert openai_client.responses.create(input=history, **request).output_text == "Sunny"


def test_a_call_cut_short_is_incomplete(openai_client):
    response = openai_client.responses.create(
        model=CALLER, input="Hi", tools=TOOLS, max_output_tokens=3
    )
    assert response.status == response.output[-1].status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"


def test_structured_output_without_a_thought(openai_client):
    text = {"format": {"type": "json_schema", "name": "sum", "schema": TOTAL}}
    response = openai_client.responses.create(
        model=THINKER, input="Hi", text=text, reasoning={"effort": "none"}
    )
    assert [item.type for item in response.output] == ["message"]
    assert json.loads(response.output_text).keys() == {"total"}


def test_logprobs(openai_client):
    response = openai_client.responses.create(model=PLAIN, input="Hi", top_logprobs=1)
    assert [t.token for t in response.output[0].content[0].logprobs] == ["One", " two", " three"]


def test_stored_state_is_refused(openai_client):
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        openai_client.responses.create(model=PLAIN, input="Hi", previous_response_id="resp_1")
