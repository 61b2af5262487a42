import json

import pytest

from tests.runtime.server.conftest import HI, THOUGHT, TOOLS, TOTAL, store
from tests.support.servers import payloads
from tests.support.sources import real_template

QWEN, DEEPSEEK = "Qwen-Qwen3-0.6B", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"


def reply(server, **body):
    """The thought, the answer and the finish reason, which must be the same when streamed."""
    choice = server.chat(**body).json()["choices"][0]
    message = choice["message"]
    whole = message.get("reasoning_content", ""), message["content"], choice["finish_reason"]
    pieces = [chunk["choices"][0] for chunk in payloads(server.chat(stream=True, **body))[:-1]]
    thought, answer = (
        "".join(piece["delta"].get(field, "") for piece in pieces)
        for field in ("reasoning_content", "content")
    )
    assert (thought, answer, pieces[-1]["finish_reason"]) == whole
    return whole


FINAL = ["<|channel|>final<|message|>", "Seven"]
STYLES = {
    "split tags": (QWEN, ["<thi", "nk>add</t", "hink>Seven", " <"], {"tags": []}, "Seven <"),
    "opened in the prompt": (
        "Qwen3.5-4B",
        ["add", "</think>", "\n\n", "  Seven"],
        {},
        "  Seven",
    ),
    "tags in the answer": (
        QWEN,
        ["<think>", "add", "</think>", "Write <think>x</think> here"],
        {},
        "Write <think>x</think> here",
    ),
    "gpt-oss": (
        "openai-gpt-oss-120b",
        ["<|channel|>analysis<|message|>", "add", "<|end|>", "<|start|>", "assistant", *FINAL],
        {},
        "Seven",
    ),
    "gemma": (
        "google-gemma-4-31B-it",
        ["<|channel>", "thought\n", "add", "<channel|>", "Seven", "<turn|>"],
        {},
        "Seven",
    ),
    "mistral": (
        "mistralai-Ministral-3-14B-Reasoning-2512",
        ["[THINK]", "add", "[/THINK]", "Seven"],
        {},
        "Seven",
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_thinking_is_separated_from_the_answer(server, shared_home, style):
    template, script, options, answer = STYLES[style]
    name = f"style/{style.replace(' ', '-')}"
    store(shared_home, name, script, real_template(template), **options)
    assert reply(server, model=name, enable_thinking=True) == ("add", answer, "stop")


@pytest.mark.parametrize(
    ("body", "thought"),
    [
        ({}, "add up"),
        ({"enable_thinking": False}, ""),
        ({"chat_template_kwargs": {"enable_thinking": False}}, ""),
        ({"chat_template_kwargs": {"enable_thinking": False}, "enable_thinking": True}, "add up"),
        ({"reasoning_effort": "none"}, ""),
        ({"reasoning_effort": "low"}, "add up"),
    ],
)
def test_each_switch_turns_thinking_on_or_off(server, body, thought):
    assert reply(server, **body) == (thought, "Seven in all", "stop")


def test_thinking_can_be_turned_off_for_a_template_with_no_switch(server, shared_home):
    name = store(shared_home, "test/no-switch", THOUGHT, real_template(DEEPSEEK))
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert reply(server, model=name, **off) == ("", "Seven in all", "stop")


def test_a_stray_closer_is_dropped_when_thinking_is_off(server, shared_home):
    name = store(shared_home, "test/stray", ["</think>", "\n\n\n", "Seven"], real_template(QWEN))
    assert reply(server, model=name, enable_thinking=False) == ("", "Seven", "stop")


def test_a_short_limit_is_spent_on_the_answer(server):
    assert reply(server, max_tokens=2) == ("", "Seven in", "length")


def test_stop_strings_apply_only_to_the_answer(server):
    assert reply(server, stop=[" up", " all"]) == ("add up", "Seven in", "stop")


def test_a_schema_constrains_only_the_answer(server):
    schema = {"type": "json_schema", "json_schema": {"name": "sum", "schema": TOTAL}}
    thought, answer, finish = reply(server, response_format=schema, temperature=0)
    assert (thought, finish) == ("add up", "stop")
    assert isinstance(json.loads(answer)["total"], int)


def test_a_budget_closes_an_endless_thinking_block(server, shared_home):
    script = {"": ["<think>", "hm", "hm"], "</think>": ["\n\n", "Seven"]}
    name = store(shared_home, "test/endless-thinker", script, real_template(QWEN))
    thought, answer, finish = reply(server, model=name, thinking_budget=16, max_tokens=200)
    assert 14 <= thought.count("hm") <= 16
    assert (answer, finish) == ("Seven", "stop")


def test_earlier_thinking_is_read_under_any_of_its_field_names(server):
    call = {"id": "call_1", "type": "function", "function": {"name": "time", "arguments": "{}"}}
    prompts = set()
    for field in ["reasoning_content", "reasoning", "thinking"]:
        turn = {"role": "assistant", "content": None, "tool_calls": [call], field: "look it up"}
        messages = [*HI, turn, {"role": "tool", "tool_call_id": "call_1", "content": "noon"}]
        prompts.add(server.post("/apply-template", messages=messages, tools=TOOLS).json()["prompt"])
    [prompt] = prompts
    assert "look it up" in prompt
