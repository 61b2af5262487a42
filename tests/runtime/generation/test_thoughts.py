"""How a thought starts and ends, on scripts that say what trained models really said."""

import json

import pytest

from fireside.runtime.core.requests import ChatRequest, Target
from fireside.runtime.core.settings import Sampling
from fireside.runtime.engine.sampling.thought import LAST_SENTENCE
from fireside.templates.conversation import Conversation, Message, Tool
from fireside.templates.prompt import Grammar
from tests.support.scripted import scripted_model
from tests.support.sources import real_template

SMOLLM3, GRANITE = "HuggingFaceTB-SmolLM3-3B", "ibm-granite-granite-3.3-2B-Instruct"
WEATHER = Tool("weather", "Get the weather", {"properties": {"city": {"type": "string"}}})
# It never repeats itself, and never ends.
RAMBLE = [f"w{n} " for n in range(500)]
ANSWERS = {"</think>": ["\n\n", "391"]}


@pytest.fixture
def ask(session, tmp_path):
    def ask(script, template="Qwen-Qwen3-0.6B", *, model=None, system=None, chat=None, **fields):
        options = {"context": 8192} | (model or {})
        path = tmp_path / f"{abs(hash(repr((script, template, options))))}.gguf"
        if not path.exists():
            scripted_model(path, script, real_template(template), **options)
        messages = [Message("system", [system])] if system else []
        conversation = Conversation([*messages, Message("user", ["17*23?"])], **chat or {})
        fields.setdefault("sampling", Sampling(temperature=0))
        return session.run(session.reply(ChatRequest(Target(str(path)), conversation, **fields)))

    return ask


def outcome(reply):
    return reply.message.text, reply.done.thinking_cut


def words(reply):
    return reply.message.thinking.count("w") - LAST_SENTENCE.count("w")


def test_each_limit_closes_the_thought_and_says_so(ask):
    script = {"": ["<think>", *RAMBLE]} | ANSWERS
    for fields, reason, length in [
        ({"think_budget": 7}, "budget", range(7, 12)),
        ({"max_tokens": 300}, "max_tokens", range(80, 150)),
        ({"think_seconds": 1e-9}, "time", range(1, 6)),
        ({"chat": {"effort": "minimal"}}, "effort", range(64, 69)),
        ({"chat": {"effort": "low"}}, "effort", range(384, 389)),
        ({"chat": {"variables": {"reasoning_effort": "minimal"}}}, "effort", range(64, 69)),
    ]:
        reply = ask(script, **fields)
        assert outcome(reply) == ("391", reason)
        assert words(reply) in length and reply.message.thinking.endswith(LAST_SENTENCE)
    for effort in [None, "high"]:
        reply = ask(script, chat={"effort": effort})
        assert (outcome(reply), reply.message.thinking.count("w")) == (("391", None), 500)
    assert outcome(ask(script, model={"context": 512})) == ("391", "context")


def test_a_template_with_its_own_effort_levels_gets_no_budget(ask):
    script = {"": [*RAMBLE[:99], "<|end|>", "391"]}
    reply = ask(script, "openai-gpt-oss-120b", chat={"effort": "minimal"}, max_tokens=400)
    assert (reply.message.thinking.count("w"), reply.done.thinking_cut) == (99, None)


def test_a_thought_that_repeats_itself_is_closed(ask):
    script = {"": ["<think>", "Wait", ", let", " me", " check. ", "Wait"]} | ANSWERS
    reply = ask(script)
    assert outcome(reply) == ("391", "loop") and reply.done.usage.thinking_tokens < 300


@pytest.mark.parametrize(
    ("fields", "reason"), [({"max_tokens": 1}, "max_tokens"), ({"think_budget": 0}, "budget")]
)
def test_a_limit_that_leaves_no_thought_turns_thinking_off(ask, fields, reason):
    reply = ask({"": ["<think>", *RAMBLE]} | ANSWERS, **fields)
    assert (reply.message.thinking, outcome(reply)) == ("", ("391", reason))
    # Granite would not have thought.
    assert outcome(ask(["391"], GRANITE, **fields)) == ("391", None)


@pytest.mark.parametrize(("margin", "reason"), [(50.0, "confident"), (0.5, None)])
def test_a_confident_model_stops_thinking_at_a_paragraph_break(ask, margin, reason):
    thought = ["<think>", *RAMBLE[:40], "so.\n\n", *RAMBLE[40:99], "</think>", "\n\n", "Done"]
    script = {"": thought, "{": ["391", "}"]}
    model = {"margin": margin, "second": {"{": "392"}}
    reply = ask(script, model=model, chat={"effort": "low"})
    assert outcome(reply) == ("Done", reason)
    assert ("w41" in reply.message.thinking) == (reason is None)
    assert "boxed" not in reply.message.thinking
    assert outcome(ask(script, model=model)) == ("Done", None)


def test_an_unwanted_thought_is_closed_as_the_template_closes_one(session, tmp_path):
    script = {"": ["<think>", "add"], "39": ["1"]}
    path = scripted_model(tmp_path / "m.gguf", script, real_template(SMOLLM3), second={"": "39"})
    messages = [Message("system", ["Be brief. /think"]), Message("user", ["17*23?"])]
    reply = session.ask(path, messages=messages, think=False)
    assert (reply.message.thinking, outcome(reply)) == ("", ("391", None))
    # <think>, two line breaks, </think>, a line break, the answer and the end.
    assert reply.done.usage.completion_tokens == 8


@pytest.mark.parametrize("stray_token", ["<|im_start|>", "<|im_end|>", "<think>"])
def test_only_an_answer_follows_a_thought(ask, stray_token):
    script = {"": ["<think>", "add", "</think>", "\n\n", stray_token], "391": ["."]}
    assert ask(script, model={"second": {"\n\n": "391"}}).message.text == "391."


def test_a_model_that_starts_the_next_turn_has_ended_its_own(ask):
    assert ask(["391", "<|im_start|>", "user", " Thanks"]).message.text == "391"


def test_a_model_that_cannot_think_says_so(ask, session):
    assert ask(["391"], "Qwen-Qwen2.5-7B-Instruct", chat={"think": True}).message.text == "391"
    assert "not a thinking model" in session.notices[-1]


def test_a_closer_that_ends_inside_a_token_adds_nothing_to_a_constrained_answer(ask):
    script, model = ["add", ".</", "think", '>{"'], {"tags": []}
    schema = Grammar("schema", '{"const": {"n": 391}}')
    reply = ask(script, GRANITE, model=model, chat={"think": True}, grammar=schema)
    assert (reply.message.thinking, reply.message.text) == ("add.", '{"n": 391}')


def test_a_whole_call_in_a_closed_thought_is_made(ask):
    call = ["<tool_call>", '{"name": "weather", "arguments": ""}', "</tool_call>"]
    reply = ask(["<think>", "So", *call, "</think>"], chat={"tools": [WEATHER]})
    assert [(call.name, call.arguments) for call in reply.message.calls] == [("weather", "{}")]


@pytest.mark.parametrize("more", [[], ["\n<tool_response>", "Sunny"]])
def test_granite_may_spell_its_call_marker_as_text(ask, more):
    # The grammar writes all that lies between the marker and the arguments.
    script = {"": ["<tool", "_call>"], "{": ['"city": "Oslo"}', "}]", *more]}
    chat = {"tools": [WEATHER], "think": False}
    reply = ask(script, GRANITE, model={"tags": []}, chat=chat)
    [made] = reply.message.calls
    assert (made.name, json.loads(made.arguments)) == ("weather", {"city": "Oslo"})
    assert reply.message.text == ""


def test_granite_is_made_to_name_the_tool_that_it_calls(ask):
    script = {"": ["<|tool_call|>", '[{"arguments": {"city": "Oslo"}}]'], ":": [" {}}]"]}
    reply = ask(script, GRANITE, chat={"tools": [WEATHER]}, max_tokens=60)
    assert [call.name for call in reply.message.calls] == ["weather"]


def test_the_likeliest_choice_is_taken_unless_a_temperature_is_given(ask):
    model = {"margin": 0.5, "second": {"\n\n": "good"}, "metadata": {"general.sampling.temp": 1.0}}
    script = {"": ["<think>", "add", "</think>", "\n\n", "Bad"]}
    choices = Grammar("choices", '["good", "bad"]', greedy=True)

    def answers(**sampling):
        fields = {"model": model, "grammar": choices, "chat": {"think": False}}
        replies = [ask(script, sampling=Sampling(seed=n, **sampling), **fields) for n in range(12)]
        return {(reply.message.text, round(reply.done.probability, 2)) for reply in replies}

    assert answers() == {("bad", 0.62)}
    assert answers(temperature=1) == {("bad", 0.62), ("good", 0.38)}
    thought = ask(script, model=model, grammar=choices)
    assert (thought.message.thinking, thought.message.text) == ("add", "bad")


def test_granite_with_tools_has_an_unwanted_thought_closed_and_is_forced_into_none(ask):
    model = {"tags": [], "second": {"": "39"}}
    # It would open one thought after another.
    off = {"tools": [WEATHER], "think": False}
    reply = ask({"": ["<", "think>", *RAMBLE], "39": ["1"]}, GRANITE, model=model, chat=off)
    assert (reply.message.thinking, reply.message.text) == ("", "391")
    reply = ask(["<", "html>"], GRANITE, model={"tags": []}, chat={"tools": [WEATHER]})
    assert (reply.message.thinking, reply.message.text) == ("", "<html>")
