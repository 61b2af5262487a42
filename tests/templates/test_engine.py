"""Prompts, thinking tags and grammars work together in the real engine."""

import json

import pytest

from fireside.runtime.core.requests import ChatRequest, Target
from fireside.runtime.core.settings import Sampling
from fireside.templates.conversation import Tool
from fireside.templates.prompt import Grammar
from tests.support.models import real_model
from tests.support.scripted import scripted_model
from tests.support.sources import real_template
from tests.templates.helpers import CLOCK, GEMMA, GPT_OSS, ask

PAINT = Tool(
    "paint",
    "Paint a wall",
    {
        "properties": {"colour": {"enum": ["red", "blue"]}, "coats": {"enum": [1, 2]}},
        "required": ["colour", "coats"],
    },
)
TOTAL = Grammar("schema", '{"const": {"total": 7}}')
# Each model thinks for ever, unless it is made to stop.
ENDLESS = {
    GPT_OSS: {"": ["<|channel|>", "analysis", "<|message|>", "hm", "hm"]},
    GEMMA: {"": ["<|channel>"], "t": ["hm", "hm"]},
    "Qwen3.5-4B": {"": ["hm", "hm"]},
    "mistralai-Ministral-3-14B-Reasoning-2512": {"": ["[THINK]", "hm", "hm"]},
}


def replies(session, path, *requests):
    return session.together(
        ChatRequest(Target(str(path)), conversation, Sampling(seed=1), 200, **fields)
        for conversation, fields in requests
    )


def assert_paints(reply):
    [call] = reply.message.calls
    arguments = json.loads(call.arguments)
    assert (call.name, reply.message.text, reply.done.finish) == ("paint", "", "tool_calls")
    assert arguments["colour"] in ("red", "blue") and arguments["coats"] in (1, 2)


@pytest.mark.parametrize("name", ENDLESS)
def test_a_grammar_applies_once_the_thinking_block_ends(name, home, session):
    path = scripted_model(home / "model.gguf", ENDLESS[name], real_template(name))
    named = {"tools": [CLOCK, PAINT], "tool_choice": "required", "tool_name": "paint"}
    thinking, silent, answer = replies(
        session,
        path,
        (ask(think=True, **named), {"think_budget": 4}),
        (ask(think=False, **named), {}),
        (ask(think=True), {"think_budget": 4, "grammar": TOTAL}),
    )
    assert_paints(thinking)
    assert_paints(silent)
    assert json.loads(answer.message.text) == {"total": 7}
    assert thinking.message.thinking.startswith("hm") and answer.message.thinking.startswith("hm")
    assert silent.message.thinking == ""


def test_a_small_model_without_tools_makes_a_valid_call(session):
    conversation = ask(
        "Paint it blue, twice", tools=[PAINT], tool_choice="required", parallel_calls=False
    )
    [reply] = replies(session, real_model("smollm2:135m"), (conversation, {}))
    assert_paints(reply)
