"""Requests as real clients write them."""

import json

import openai
import pytest

from tests.runtime.server.conftest import CALLER, FUNCTIONS, HI, PLAIN, THINKER, TOOLS, store
from tests.support.servers import payloads

GRAMMAR = {"syntax": "lark", "definition": 'start: "*** Begin" /(?s:.*)/'}
PATCH = {
    "type": "custom",
    "custom": {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}},
}


def prompt(server, **body):
    response = server.http.post("/apply-template", content=json.dumps({"model": CALLER} | body))
    assert response.is_success, response.text
    return response.json()["prompt"]


def test_a_lone_surrogate_is_replaced_in_a_message_and_in_arguments(server):
    call = {"id": "a", "function": {"name": "time", "arguments": json.dumps({"zone": "at \ud83d"})}}
    messages = [
        {"role": "user", "content": "cut \ud83d here"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "\ude00"},
    ]
    text = prompt(server, messages=messages, tools=TOOLS)
    assert "cut \ufffd here" in text


def test_numbers_flags_and_empty_objects_may_be_spelled_as_other_languages_do(server):
    loose = {"max_tokens": 2.0, "temperature": "0", "seed": -1.0, "top_k": "-1", "stream": "false"}
    tool = {"type": "function", "function": {"name": "now", "parameters": []}}
    assert server.say(model=PLAIN, **loose, logit_bias=[], tools=[tool]) == "One two"
    reply = server.post("/api/chat", model=PLAIN, messages=HI, options=[], stream=False).json()
    assert reply["message"]["content"] == "One two three"
    for wrong in [{"max_tokens": 2.5}, {"temperature": "nan"}, {"stream": "often"}]:
        assert next(iter(wrong)) in server.chat(**wrong).json()["error"]["message"]


def test_streamed_logprobs_come_with_their_text(server):
    *chunks, _ = payloads(server.chat(model=THINKER, stream=True, logprobs=True))
    choices = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["logprobs"]]
    tokens = [[entry["token"] for entry in choice["logprobs"]["content"]] for choice in choices]
    assert [(choice["delta"], own[-1]) for choice, own in zip(choices, tokens, strict=True)] == [
        *(({"reasoning_content": word}, word) for word in ["add", " up"]),
        *(({"content": word}, word) for word in ["Seven", " in", " all"]),
    ]
    whole = server.chat(model=THINKER, logprobs=True).json()["choices"][0]["logprobs"]["content"]
    assert [token for own in tokens for token in own] == [entry["token"] for entry in whole]


@pytest.mark.parametrize("mode", ["required"])
def test_only_allowed_tools_are_offered(server, openai_client, mode):
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "time"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    text = prompt(server, messages=HI, tools=TOOLS, tool_choice=choice)
    assert text == prompt(server, messages=HI, tools=TOOLS[1:], tool_choice=mode)
    refusal = server.chat(tools=TOOLS[:1], tool_choice=choice)
    assert (refusal.status_code, "'time'" in refusal.text) == (400, True)

    tools = [{"type": "function", **function} for function in FUNCTIONS]
    names = [{"type": "function", "name": "time"}, {"type": "web_search"}]
    choice = {"type": "allowed_tools", "mode": mode, "tools": names}
    response = openai_client.responses.create(
        model=CALLER, input="Hi", tools=tools, tool_choice=choice, max_output_tokens=300
    )
    assert {item.name for item in response.output if item.type == "function_call"} == {"time"}


def test_a_custom_tool_makes_a_loop_in_chat_completions(server, openai_client, shared_home):
    script = [
        '<tool_call>{"name": "patch", "arguments": {"input": "*** Begin',
        '\\n+a"}}</tool_call>',
        '<tool_call>{"name": "time", "arguments": {"zone": "CET"}}</tool_call>',
    ]
    request = {"model": store(shared_home, "test/patcher", script, tags=[]), "messages": HI}
    request["tools"] = tools = [PATCH, *TOOLS]
    message = openai_client.chat.completions.create(**request).choices[0].message
    patch, time = message.tool_calls
    assert (patch.type, patch.custom.name, patch.custom.input) == (
        "custom",
        "patch",
        "*** Begin\n+a",
    )
    assert time.function.name == "time"

    # The SDK's types for chunks know only functions, so this client does not check them.
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        chunks = list(client.chat.completions.create(**request, stream=True))
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert [delta.custom for delta in deltas if delta.index == 0] == [
        {"name": "patch", "input": ""},
        {"input": "*** Begin\n+a"},
    ]

    result = {"role": "tool", "tool_call_id": patch.id, "content": "Done"}
    text = prompt(server, messages=[*HI, message.to_dict(), result], tools=tools)
    assert '{"input": "*** Begin\\n+a"}' in text
    assert "lark grammar" in text
    choice = {"type": "custom", "custom": {"name": "patch"}}
    forced = openai_client.chat.completions.create(**request, tool_choice=choice, max_tokens=200)
    assert [call.type for call in forced.choices[0].message.tool_calls] == ["custom"]


def test_the_vercel_ai_sdks_tool_loop_and_next_turn_refer_to_earlier_items(server):
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", **FUNCTIONS[0]["parameters"]}
    tool = {"type": "function", "name": "weather", "parameters": schema, "strict": False}
    items = [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]

    def step():
        tools = [tool, {"type": "function", **FUNCTIONS[1]}]
        request = {"model": CALLER, "tools": tools, "tool_choice": "auto", "stream": True}
        response = payloads(server.post("/v1/responses", input=items, **request))[-1]["response"]
        assert (response["status"], response.get("warnings")) == ("completed", None)
        return response["output"]

    message, call, *_ = step()
    items += [
        {"type": "item_reference", "id": message["id"]},
        {name: call[name] for name in ("type", "call_id", "name", "arguments")},
        {"type": "function_call_output", "call_id": call["call_id"], "output": '{"c":18}'},
    ]
    [answer] = step()
    items += [{"type": "item_reference", "id": answer["id"]}, items[0]]
    assert [item["content"][0]["text"] for item in (answer, *step())] == ["Sunny", "Sunny"]


def test_a_streamed_thinking_block_has_the_signature_that_vercels_sdk_needs(server):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    request = {"model": THINKER, "max_tokens": 5120, "thinking": thinking, "stream": True}
    events = payloads(server.post("/v1/messages", messages=HI, **request))
    thought = [event for event in events if event.get("index") == 0]
    assert thought[-2]["delta"]["type"] == "signature_delta"
