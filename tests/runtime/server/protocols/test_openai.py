import json
import math
from functools import partial

import openai
import pytest

from tests.runtime.server.conftest import (
    CALLER,
    ENDLESS,
    EXPECTED_CALLS,
    HI,
    PLAIN,
    THINKER,
    TOOLS,
    TOTAL,
    store,
)
from tests.runtime.server.protocols.helpers import complete
from tests.support.servers import payloads
from tests.support.sources import real_template


def calls_of(message):
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or []]


def test_the_model_list_begins_with_the_served_model(openai_client):
    names = [model.id for model in openai_client.models.list()]
    assert names[0] == THINKER
    assert {CALLER, PLAIN} < set(names)
    assert openai_client.models.retrieve(PLAIN).id == PLAIN


def test_a_whole_reply_has_true_usage_and_timings(openai_client, server):
    reply = openai_client.chat.completions.create(model=PLAIN, messages=HI)
    assert reply.choices[0].message.content == "One two three"
    assert reply.choices[0].finish_reason == "stop"
    prompt = server.post("/apply-template", model=PLAIN, messages=HI).json()
    assert reply.usage.prompt_tokens == len(prompt["tokens"])
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens
    assert reply.timings["predicted_n"] == reply.usage.completion_tokens >= 3


def test_a_stream_opens_with_the_role_and_ends_with_the_reason(openai_client):
    chunks = list(openai_client.chat.completions.create(model=PLAIN, messages=HI, stream=True))
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "One two three"
    assert [chunk.choices[0].finish_reason for chunk in chunks][-2:] == [None, "stop"]
    assert len({chunk.id for chunk in chunks}) == 1


@pytest.mark.parametrize(
    ("options", "num_usages"), [(None, 0), ({}, 0), ({"include_usage": True}, 1)]
)
def test_usage_is_streamed_only_on_request(server, options, num_usages):
    *chunks, last = payloads(server.chat(stream=True, stream_options=options))
    assert last == "[DONE]"
    assert [chunk for chunk in chunks if chunk.get("usage")] == chunks[len(chunks) - num_usages :]


def test_each_spelling_of_the_token_limit_is_obeyed(server, shared_home):
    name = store(shared_home, "test/short", ["la", "la"], context=256)
    reply = server.chat(model=name, max_completion_tokens=5, max_tokens=9).json()
    assert reply["usage"]["completion_tokens"] == 5
    assert reply["choices"][0]["finish_reason"] == "length"
    assert server.chat(model=name, n_predict=3).json()["usage"]["completion_tokens"] == 3
    for limit in [-1, 1_000_000, 10**30, None]:
        assert server.chat(model=name, max_tokens=limit).json()["usage"]["total_tokens"] >= 255


def test_the_request_beats_the_preset_which_beats_the_model(server, shared_home):
    # Only the likeliest word survives the model's own top_k.
    options = {"second": {"": "No"}, "margin": 0.1, "metadata": {"general.sampling.top_k": 1}}
    name = store(shared_home, "test/unsure", ["Yes"], **options)
    with (shared_home / "fireside/config.toml").open("a") as config:
        config.write(f'[presets.wide]\nmodel = "{name}"\ntop_k = 2\n')

    def words(**body):
        choices = server.chat(n=24, seed=1, max_tokens=1, **body).json()["choices"]
        return {choice["message"]["content"] for choice in choices}

    assert words(model=name) == {"Yes"}
    assert words(model="wide") == {"Yes", "No"}
    assert words(model="wide", temperature=0) == {"Yes"}


def test_text_blocks_are_joined_and_the_developer_is_the_system(server):
    blocks = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "developer", "content": "Be kind"}, {"role": "user", "content": blocks}]
    prompt = server.post("/apply-template", messages=messages).json()["prompt"]
    assert "system\nBe kind" in prompt
    assert "user\none\ntwo" in prompt


def test_a_follow_up_reports_cached_tokens(openai_client):
    messages = [{"role": "user", "content": "A question of some length. " * 8}]
    first = openai_client.chat.completions.create(model=PLAIN, messages=messages)
    messages += [{"role": "assistant", "content": "One two three"}, *HI]
    second = openai_client.chat.completions.create(model=PLAIN, messages=messages)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1


def test_choices_count_their_prompt_once(openai_client):
    one = openai_client.chat.completions.create(model=PLAIN, messages=HI)
    options = {"n": 3, "stream_options": {"include_usage": True}}
    with openai_client.chat.completions.stream(model=PLAIN, messages=HI, **options) as stream:
        three = stream.get_final_completion()
    assert [choice.message.content for choice in three.choices] == ["One two three"] * 3
    assert three.usage.prompt_tokens == one.usage.prompt_tokens
    assert three.usage.completion_tokens == 3 * one.usage.completion_tokens


def test_logprobs_are_the_same_whole_and_streamed(openai_client):
    request = {"model": PLAIN, "messages": HI, "logprobs": True, "top_logprobs": 2}
    whole = openai_client.chat.completions.create(**request).choices[0].logprobs.content
    with openai_client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion().choices[0].logprobs.content
    assert [t.token for t in whole] == [t.token for t in streamed] == ["One", " two", " three"]
    assert [top.token for top in whole[0].top_logprobs] == ["One", " two"]
    assert whole[0].bytes == list(b"One")
    assert math.exp(whole[0].logprob) == pytest.approx(1)


def test_logit_bias_favours_a_token(server):
    [token] = server.post("/tokenize", model=PLAIN, content="7").json()["tokens"]
    assert server.say(model=PLAIN, logit_bias={token: 100}, max_tokens=2) == "77"


def test_text_completions_take_texts_and_tokens(openai_client, server):
    create = partial(complete, openai_client)
    tokens = server.post("/tokenize", model=PLAIN, content="Count:").json()["tokens"]
    assert server.post("/detokenize", model=PLAIN, tokens=tokens).json() == {"content": "Count:"}
    assert create(model=PLAIN, prompt=tokens).choices[0].text == "One two three"
    several = create(model=PLAIN, prompt=["a", "bc"], n=2, stop=" three", logprobs=1)
    assert [(c.index, c.text) for c in several.choices] == [(n, "One two") for n in range(4)]
    assert several.choices[0].logprobs.text_offset[:2] == [0, 3]
    assert several.usage.prompt_tokens == 3


def test_streamed_text_completions(server):
    # The SDK's strict mode cannot read these: its type has no place for a null finish reason.
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        chunks = list(complete(client, model=PLAIN, prompt="a", stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "One two three"
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_a_tool_loop(openai_client):
    create = openai_client.chat.completions.create
    choice = create(model=CALLER, messages=HI, tools=TOOLS).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Checking.", "tool_calls")
    assert calls_of(choice.message) == EXPECTED_CALLS
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "18 C"}]}
        for call in choice.message.tool_calls
    ]
    last = create(model=CALLER, messages=[*HI, choice.message, *results], tools=TOOLS)
    assert last.choices[0].message.content == "Sunny"


def test_streamed_calls_come_in_indexed_fragments(openai_client):
    with openai_client.chat.completions.stream(model=CALLER, messages=HI, tools=TOOLS) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        message = stream.get_final_completion().choices[0].message
    assert calls_of(message) == EXPECTED_CALLS
    assert len({call.id for call in message.tool_calls}) == 2
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    first = [delta for delta in deltas if delta.index == 0]
    assert (first[0].function.name, first[0].function.arguments) == ("weather", "")
    assert len(first) > 2


def test_a_truncated_call_stays_invalid_and_can_be_replayed(server):
    choice = server.chat(model=CALLER, tools=TOOLS, max_tokens=3).json()["choices"][0]
    assert choice["finish_reason"] == "length"
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"city": "Os'
    replay = server.chat(model=CALLER, tools=TOOLS, messages=[*HI, choice["message"], *HI])
    assert replay.status_code == 200


def test_each_tool_choice_is_obeyed(openai_client):
    def calls(model, choice, **more):
        request = {"model": model, "messages": HI, "tools": TOOLS, "tool_choice": choice}
        reply = openai_client.chat.completions.create(**request, max_tokens=300, **more)
        return [name for name, _ in calls_of(reply.choices[0].message)]

    assert calls(PLAIN, "required")[0] in ("weather", "time")
    assert set(calls(CALLER, {"type": "function", "function": {"name": "time"}})) == {"time"}
    assert calls(CALLER, "none") == []
    assert calls(CALLER, "auto", parallel_tool_calls=False) == ["weather"]
    with pytest.raises(openai.BadRequestError, match="absent"):
        calls(CALLER, {"type": "function", "function": {"name": "absent"}})


def test_tool_choice_none_keeps_the_cached_prompt_and_shows_no_call(server):
    request = {"model": CALLER, "tools": TOOLS}
    cached = server.chat("May I?", **request).json()["usage"]["prompt_tokens"]
    reply = server.chat("May I?", tool_choice="none", **request).json()
    [choice] = reply["choices"]
    assert choice["message"] == {"role": "assistant", "content": "Checking."}
    assert choice["finish_reason"] == "stop"
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > cached - 20


def test_a_template_for_tools_is_used_only_with_tools(server, shared_home):
    metadata = {"tokenizer.chat_template.tool_use": real_template("Qwen-Qwen2.5-7B-Instruct")}
    model = store(shared_home, "test/two-templates", ["One"], metadata=metadata)
    plain, tooled = (
        server.post("/apply-template", model=model, messages=HI, tools=tools).json()["prompt"]
        for tools in ([], TOOLS)
    )
    assert ("You are Qwen" in plain, "You are Qwen" in tooled) == (False, True)


def test_formats_and_grammars_constrain_the_answer(server):
    assert server.say(model=PLAIN, grammar='root ::= "yes" | "no"') in ("yes", "no")
    assert json.loads(server.say(model=PLAIN, json_schema=TOTAL)).keys() == {"total"}
    any_object = server.say(model=PLAIN, response_format={"type": "json_object"}, max_tokens=50)
    assert any_object.startswith("{")


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ({"json_schema": {"type": "string", "pattern": "(["}}, "regex"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"grammar": 'other ::= "a"'}, "root"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "only one"),
        ({"response_format": {"type": "json_schema"}}, "schema"),
        ({"messages": []}, "no messages"),
        ({"temperature": 2.5}, "temperature"),
        ({"top_p": -1}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 1000}, "$.n"),
        ({"logit_bias": {"999999": 1}}, "999"),
        ({"modalities": ["audio"]}, "`modalities` is not supported"),
        ({"mirostat": 2}, "`mirostat` is not supported"),
    ],
)
def test_bad_requests_are_refused_by_name_before_any_stream(server, body, problem):
    response = server.chat(stream=True, **body)
    assert response.status_code == 400
    assert problem in response.json()["error"]["message"]
    assert server.say(unknown_field=1, mirostat=0) == "Seven in all"


def test_an_unknown_model_lists_the_known_ones(openai_client):
    with pytest.raises(openai.NotFoundError, match=ENDLESS) as raised:
        openai_client.chat.completions.create(model="gpt-4o", messages=HI)
    assert raised.value.code == "model_not_found"


def test_a_prompt_too_long_is_refused_with_both_sizes(openai_client):
    messages = [{"role": "user", "content": "x" * 5000}]
    with pytest.raises(openai.BadRequestError, match=r"5,0\d\d.*4,096") as raised:
        openai_client.chat.completions.create(model=PLAIN, messages=messages, stream=True)
    assert raised.value.code == "context_length_exceeded"
