"""Trained models through each protocol's official SDK: a thought, a call, a result and a schema."""

import json

import anthropic
import ollama
import openai
import pytest

from tests.trained.conftest import THINKERS

pytestmark = pytest.mark.trained

QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
RESULT = '{"celsius": 17, "sky": "rain"}'
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
WEATHER = {"name": "weather", "description": "Get the weather in a city.", "parameters": CITY}
CAPITAL = {"role": "user", "content": "What is the capital of Norway?"}
BRIEFLY = {"enable_thinking": True, "thinking_budget": 12}


def check_answer(text, usage=None):
    assert "17" in text and "<" not in text
    if usage:
        cached, read = usage
        assert cached > read / 2


def test_chat_completions(model, server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")

    def create(*messages, **options):
        return client.chat.completions.create(
            model=model, messages=messages, extra_body=BRIEFLY, **options
        )

    tools = [{"type": "function", "function": WEATHER}]
    [choice] = create(QUESTION, tools=tools).choices
    [call] = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Oslo"},
    )
    assert choice.model_extra.get("thinking_cut") == ("budget" if model in THINKERS else None)
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    reply = create(QUESTION, choice.message, result, tools=tools)
    message, usage = reply.choices[0].message, reply.usage
    counts = usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens
    check_answer(message.content, counts)
    shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    chunks = create(CAPITAL, response_format=shape, stream=True)
    assert json.loads("".join(c.choices[0].delta.content or "" for c in chunks)) == {"city": "Oslo"}


def test_responses(model, server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")

    def create(*items, **options):
        return client.responses.create(model=model, input=items, extra_body=BRIEFLY, **options)

    tools = [{"type": "function"} | WEATHER]
    output = create(QUESTION, tools=tools).output
    assert json.loads(output[-1].arguments) == {"city": "Oslo"}
    assert (output[0].type == "reasoning") == (model in THINKERS)
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": RESULT}
    reply = create(QUESTION, *output, result, tools=tools)
    counts = reply.usage.input_tokens_details.cached_tokens, reply.usage.input_tokens
    check_answer(reply.output_text, counts)
    shape = {"format": {"type": "json_schema", "name": "city", "schema": CITY}}
    assert json.loads(create(CAPITAL, text=shape).output_text) == {"city": "Oslo"}


def test_messages(model, server):
    client = anthropic.Anthropic(base_url=server.url, api_key="none")

    def create(*messages, **options):
        thinking = {"type": "enabled", "budget_tokens": 12}
        with client.messages.stream(
            model=model, messages=messages, max_tokens=400, thinking=thinking, **options
        ) as stream:
            return stream.get_final_message()

    tools = [{"name": "weather", "description": WEATHER["description"], "input_schema": CITY}]
    blocks = create(QUESTION, tools=tools).content
    assert blocks[-1].input == {"city": "Oslo"}
    assert (blocks[0].type == "thinking") == (model in THINKERS)
    result = [{"type": "tool_result", "tool_use_id": blocks[-1].id, "content": RESULT}]
    turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": result}]
    reply = create(QUESTION, *turns, tools=tools)
    cached = reply.usage.cache_read_input_tokens
    counts = cached, cached + reply.usage.input_tokens
    check_answer(reply.content[-1].text, counts)
    reply = create(CAPITAL, output_config={"format": {"type": "json_schema", "schema": CITY}})
    assert json.loads(reply.content[-1].text) == {"city": "Oslo"}


def test_ollama(model, server):
    client = ollama.Client(server.url)
    # Its SDK has no field for a budget, so a limit on the whole reply closes the thought.
    options = {"think": True, "options": {"num_predict": 128}}
    tools = [{"type": "function", "function": WEATHER}]
    message = client.chat(model, [QUESTION], tools=tools, **options).message
    assert message.tool_calls[0].function.arguments == {"city": "Oslo"}
    assert bool(message.thinking) == (model in THINKERS)
    result = {"role": "tool", "tool_name": "weather", "content": RESULT}
    message = client.chat(model, [QUESTION, message, result], tools=tools, **options).message
    check_answer(message.content)
    message = client.chat(model, [CAPITAL], format=CITY, think=False).message
    assert (json.loads(message.content), message.thinking or "") == ({"city": "Oslo"}, "")


def test_dry_breaks_a_repetition(server):
    line = "I must not tell lies. "
    body = {"prompt": (line * 6).strip(), "max_tokens": 30}
    plain, dry = (
        server.post("/v1/completions", **body, dry_multiplier=multiplier).json()["choices"][0]
        for multiplier in (0, 0.8)
    )
    assert plain["text"].count(line.strip()) >= 3 > dry["text"].count(line.strip())
