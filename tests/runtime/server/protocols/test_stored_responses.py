"""Responses that later requests refer to."""

import json
import os
from pathlib import Path

import openai
import pytest

from tests.runtime.server.conftest import CALLER, ENDLESS, FUNCTIONS, HI, PLAIN, THOUGHT, store
from tests.support.servers import wait_for

TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
# It shows every thought, so the length of a prompt tells how often one is in it.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MORE = {"role": "user", "content": [{"type": "input_text", "text": "More"}]}


@pytest.fixture(scope="module")
def create(shared_home, openai_client):
    model = store(shared_home, "test/recaller", THOUGHT, TEMPLATE)
    return lambda **request: openai_client.responses.create(model=model, **request)


def test_every_way_of_sending_a_turn_back_gives_the_same_prompt(create):
    first = create(input="Hi", instructions="Not carried over", reasoning={"summary": "auto"})
    thought, answer = (item.to_dict() for item in first.output)

    def size(*items):
        return create(input=[*HI, *items, MORE]).usage.input_tokens

    whole = size(thought | {"id": "rs_other", "summary": []}, answer)
    assert whole == size(answer) + len(["<think>", *"add up", "</think>"])
    assert size(thought, answer) == whole
    assert size(thought | {"id": "rs_other", "content": []}, answer) == whole
    assert size({"type": "reasoning", "id": thought["id"], "summary": []}, answer) == whole
    # As the Vercel AI SDK does by default.
    assert size(*({"type": "item_reference", "id": item.id} for item in first.output)) == whole
    assert size(*({"id": item.id} for item in first.output)) == whole

    second = create(input="More", previous_response_id=first.id)
    assert (second.usage.input_tokens, second.previous_response_id) == (whole, first.id)
    third = create(input="More", previous_response_id=second.id)
    assert third.usage.input_tokens == size(thought, answer, MORE, thought, answer)


def test_reasoning_round_trips_as_encrypted_content_with_nothing_stored(create):
    first = create(input="Hi", store=False, include=["reasoning.encrypted_content"])
    thought, answer = (item.to_dict() for item in first.output)
    # As the Vercel AI SDK sends it, which drops a thought that lacks this field.
    sent = {"type": "reasoning", "encrypted_content": thought["encrypted_content"], "summary": []}
    second = create(input=[*HI, sent, answer, MORE])
    whole = create(input=[*HI, thought | {"encrypted_content": None}, answer, MORE])
    assert second.usage.input_tokens == whole.usage.input_tokens
    assert "warnings" not in second.model_extra


def test_input_tokens_are_counted_through_a_chain(openai_client):
    first = openai_client.responses.create(model=PLAIN, input="Hi")
    request = {"model": PLAIN, "input": "More", "previous_response_id": first.id}
    counted = openai_client.responses.input_tokens.count(**request).input_tokens
    assert counted == openai_client.responses.create(**request).usage.input_tokens


def test_a_streamed_tool_loop_goes_on_from_the_previous_response(openai_client):
    request = {"model": CALLER, "tools": TOOLS}
    *_, last = openai_client.responses.create(input="Hi", stream=True, **request)
    _, *calls = last.response.output
    results = [{"type": "function_call_output", "call_id": c.call_id, "output": ""} for c in calls]
    request["previous_response_id"] = last.response.id
    assert openai_client.responses.create(input=results, **request).output_text == "Sunny"


@pytest.mark.parametrize("why", ["not stored", "deleted", "another key"])
def test_an_id_that_is_not_kept_for_the_caller_gets_openais_errors(openai_client, why):
    client = openai_client
    made = client.responses.create(model=PLAIN, input="Hi", store=why != "not stored")
    if why == "deleted":
        client.responses.delete(made.id)
    elif why == "another key":
        client = client.with_options(api_key="other")

    with pytest.raises(openai.BadRequestError, match="Previous response with id") as refusal:
        client.responses.create(model=PLAIN, input="Hi", previous_response_id=made.id)
    error = refusal.value
    assert (error.code, error.param) == ("previous_response_not_found", "previous_response_id")
    reference = {"type": "item_reference", "id": made.output[0].id}
    with pytest.raises(openai.NotFoundError, match=f"Item with id '{reference['id']}' not found"):
        client.responses.create(model=PLAIN, input=[*HI, reference, *HI])
    for route in (client.responses.retrieve, client.responses.delete):
        with pytest.raises(openai.NotFoundError, match="Response with id"):
            route(made.id)
    if why == "another key":
        assert openai_client.responses.retrieve(made.id) == made


def test_a_stored_response_is_on_no_disk_and_in_no_log(openai_client, server):
    secret = "a secret of the conversation"
    made = openai_client.responses.create(model=PLAIN, input=secret, metadata={"note": secret})
    assert openai_client.responses.retrieve(made.id).metadata == {"note": secret}
    files = [path for path in Path(os.environ["FIRESIDE_HOME"]).rglob("*") if path.is_file()]
    assert files and not [path for path in files if secret.encode() in path.read_bytes()]
    assert secret not in server.log


def test_a_cancelled_response_is_stored_and_can_be_referred_to(server):
    request = {"model": ENDLESS, "input": "Hi", "stream": True}
    with server.http.stream("POST", "/v1/responses", json=request) as stream:
        events = (json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data"))
        id = next(events)["response"]["id"]
        item_id = next(event["item_id"] for event in events if "delta" in event)
    wait_for(lambda: server.http.get(f"/v1/responses/{id}").is_success)
    kept = server.http.get(f"/v1/responses/{id}").json()
    assert (kept["status"], kept["output"][0]["content"][0]["text"][:2]) == ("cancelled", "la")
    items = [*HI, {"type": "item_reference", "id": item_id}, *HI]
    assert server.post("/v1/responses", model=ENDLESS, input=items, max_output_tokens=1).is_success


def test_references_cannot_make_a_conversation_larger_than_a_body(server):
    made = server.post("/v1/responses", model=ENDLESS, input="Hi", max_output_tokens=400).json()
    refusal = server.post("/v1/responses", input=[{"id": made["output"][0]["id"]}] * 90_000)
    assert (refusal.status_code, "64 MiB" in refusal.text) == (400, True)
