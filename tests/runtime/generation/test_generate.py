"""Thoughts, grammars and limits, from a request through the real engine to its events."""

import json

import pytest

from fireside.runtime.core.errors import ContextOverflow, InvalidRequest
from fireside.runtime.core.requests import ChatRequest, Target
from fireside.runtime.core.settings import Sampling
from fireside.runtime.engine.cache import disk
from fireside.runtime.engine.sampling.thought import LAST_SENTENCE
from fireside.runtime.generation.render import IMAGE_PLACEHOLDER
from fireside.templates.conversation import Call, Conversation, Image, Message, Tool
from fireside.templates.prompt import Grammar
from tests.support.models import real_model
from tests.support.scripted import scripted_model
from tests.support.session import request
from tests.support.sources import real_template

THINKER = ["<think>", "add", " them", "</think>", "\n\n", "Seven"]
TOTAL = {"type": "object", "properties": {"total": {"enum": [7, 8]}}, "required": ["total"]}
SCHEMA = Grammar("schema", json.dumps(TOTAL | {"additionalProperties": False}))


def parts(reply):
    thought = reply.message.thinking.removesuffix(f"...\n\n{LAST_SENTENCE}")
    return thought.strip(), reply.message.text, reply.done.finish


@pytest.mark.parametrize(
    "template", ["Qwen-Qwen3-0.6B", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"]
)
def test_thoughts_obey_the_switch_the_budget_and_the_grammar(session, tmp_path, template):
    model = scripted_model(tmp_path / "m.gguf", THINKER, real_template(template))
    thought = parts(session.ask(model, think=True))[0]
    assert thought.endswith("add them")
    assert parts(session.ask(model, think=False)) == ("", "Seven", "stop")
    assert parts(session.ask(model, think=True, think_budget=0)) == ("", "Seven", "stop")
    assert parts(session.ask(model, think=True, grammar=SCHEMA)) == (
        thought,
        '{"total": 7}',
        "stop",
    )
    assert parts(session.ask(model, think=False, grammar=SCHEMA)) == ("", '{"total": 7}', "stop")


def test_an_endless_thought_is_closed_at_its_budget(session, tmp_path):
    script = {"": ["<think>", "hm", "hm"], "</think>": ["\n\n", "Seven"]}
    model = scripted_model(tmp_path / "m.gguf", script, real_template("Qwen-Qwen3-0.6B"))
    assert parts(session.ask(model, think_budget=16, max_tokens=200)) == (
        "hm" * 16,
        "Seven",
        "stop",
    )
    constrained = session.ask(model, think_budget=3, grammar=SCHEMA)
    assert parts(constrained) == ("hm" * 3, '{"total": 7}', "stop")


def test_a_thought_of_several_marker_tokens_is_limited_and_left_unconstrained(session, tmp_path):
    script = {
        "": ["<|channel|>", "analysis", "<|message|>", "hm", "hm"],
        "<|end|>": ["<|start|>"],
    }
    model = scripted_model(tmp_path / "m.gguf", script, real_template("openai-gpt-oss-120b"))
    assert parts(session.ask(model, think_budget=2, grammar=SCHEMA)) == (
        "hmhm",
        '{"total": 7}',
        "stop",
    )


def test_grammars_are_checked_first_and_a_truncated_answer_says_so(session, tmp_path):
    model = scripted_model(tmp_path / "m.gguf", "Seven")
    for grammar, problem in [
        (Grammar("schema", '{"type": "string", "pattern": "(["}'), "regex|pattern"),
        (Grammar("schema", '{"$ref": "#/$defs/gone"}'), "gone"),
        (Grammar("grammar", 'answer ::= "yes"'), "root|start"),
        (Grammar("schema", " " * 2**21), "limit"),
    ]:
        with pytest.raises(InvalidRequest, match=problem):
            session.ask(model, grammar=grammar)
    for source in ['root ::= "yes"', 'start: "yes"']:
        assert parts(session.ask(model, grammar=Grammar("grammar", source))) == ("", "yes", "stop")
    assert parts(session.ask(model, grammar=SCHEMA, max_tokens=3)) == ("", '{"t', "length")


def test_a_character_split_over_tokens_arrives_whole(session, tmp_path):
    model = scripted_model(tmp_path / "m.gguf", [bytes([byte]) for byte in "火".encode()])
    assert session.ask(model).message.text == "火"


def test_bad_requests_are_refused_and_the_engine_lives(session, tmp_path):
    model = scripted_model(tmp_path / "m.gguf", "Seven", context=2048)
    with pytest.raises(ContextOverflow, match=r"3,0\d\d tokens.*2,048"):
        session.ask(model, "x" * 3000)
    [engine] = session.engines()
    for fields in [
        {"logit_bias": {10**6: 1}},
        {"logit_bias": {-1: 1}},
        {"max_tokens": 10**30},
    ]:
        with pytest.raises(InvalidRequest):
            session.ask(model, **fields)
    assert session.ask(model).message.text == "Seven"
    assert session.engines() == [engine]


def test_two_requests_that_outgrow_the_pool_both_finish(session, tmp_path):
    model = scripted_model(tmp_path / "m.gguf", ["on", "on"], context=2048)
    replies = session.together([request(model, letter * 700, max_tokens=700) for letter in "ab"])
    assert [reply.message.text for reply in replies] == ["on" * 700] * 2


def test_a_long_prompt_resumes_after_a_restart_unless_it_was_private(session, tmp_path):
    model = scripted_model(tmp_path / "m.gguf", "Seven")
    session.ask(model, "a" * 1000)
    session.ask(model, "b" * 1000, disk_cache=False)
    session.run(session.registry.unload_and_reset())
    assert disk.usage()[0] == 1
    assert session.ask(model, "a" * 1000).done.usage.cached_tokens > 1000
    assert session.ask(model, "b" * 1000).done.usage.cached_tokens < 20
    # A state of another type is another entry.
    assert session.ask(model, "a" * 1000, load={"kv_type": "q8_0"}).done.usage.cached_tokens == 0


def test_a_real_model_answers_repeats_itself_under_a_seed_and_keeps_to_a_schema(session):
    model = real_model("smollm2:135m")
    question = Message("user", ["What is the capital of France?"])
    first = session.ask(model, messages=[question], max_tokens=12, load={"ctx": 1024})
    assert "Paris" in first.message.text
    turns = [question, first.message, Message("user", ["Write a long poem about it."])]
    sampling = Sampling(temperature=1.2, seed=5)
    cold, warm = (
        session.ask(model, messages=turns, sampling=sampling, max_tokens=80) for _ in "12"
    )
    assert cold.message.text == warm.message.text
    assert (
        first.done.usage.prompt_tokens
        < cold.done.usage.cached_tokens
        < warm.done.usage.cached_tokens
    )
    answer = session.ask(model, "What is 3 + 4?", grammar=SCHEMA)
    assert json.loads(answer.message.text)["total"] in (7, 8)


def test_a_placeholder_replaces_an_image_unless_the_question_is_about_it(session, tmp_path, caplog):
    model = scripted_model(tmp_path / "m.gguf", "Seven", cues={IMAGE_PLACEHOLDER: ["Unseen"]})
    question, shown = Message("user", ["Look"]), Message("user", ["Look", Image(b"png")])
    calling = Message("assistant", calls=[Call("1", "screenshot", "{}")])
    for conversation in [
        Conversation([shown, Message("assistant", ["Red"]), question]),
        Conversation([question, calling, Message("tool", [Image(b"png")], call_id="1")]),
        # Chat Completions has no images in results, so agents send them as the user's.
        Conversation([question, calling, Message("tool", ["Done"], call_id="1"), shown]),
    ]:
        session.notices.clear()
        chat = ChatRequest(Target(str(model)), conversation, Sampling(temperature=0))
        reply = session.run(session.reply(chat))
        assert (reply.message.text, reply.done.warnings) == ("Unseen", (session.notices[-1],))
        assert "cannot see images" in session.notices[-1]
    assert "cannot see images" in caplog.text
    for conversation in [
        Conversation([shown, Message("assistant", ["Red"]), shown]),
        Conversation([shown], [Tool("screenshot")]),
        Conversation([shown, question]),
        Conversation([shown, Message("assistant", ["It is"])]),
    ]:
        with pytest.raises(InvalidRequest, match="cannot see images"):
            session.run(session.reply(ChatRequest(Target(str(model)), conversation)))


@pytest.mark.parametrize(
    ("template", "script"),
    [
        ("Qwen-Qwen3-0.6B", {"": ["<think>", "add"], "</think>": ["\n\n", "Seven"]}),
        ("Qwen-QwQ-32B", {"": ["add"], "</think>": ["\n\n", "Seven"]}),
        (
            "openai-gpt-oss-120b",
            {"": ["<|channel|>analysis<|message|>add"], "<|message|>": ["Seven"]},
        ),
    ],
)
def test_a_turn_that_ends_inside_its_thought_goes_on_to_answer(session, tmp_path, template, script):
    model = scripted_model(tmp_path / "m.gguf", script, real_template(template))
    assert parts(session.ask(model)) == ("add", "Seven", "stop")
    assert parts(session.ask(model, grammar=SCHEMA))[1:] == ('{"total": 7}', "stop")


def test_a_model_may_not_end_right_after_the_thought_that_was_closed_for_it(session, tmp_path):
    script = {"": ["<think>", "add"], "</think>": ["\n\n"]}
    source = real_template("Qwen-Qwen3-0.6B")
    model = scripted_model(tmp_path / "m.gguf", script, source, second={"\n\n": "Seven"})
    assert parts(session.ask(model))[1].startswith("Seven")


def test_a_call_inside_a_thought_may_end_the_turn(session, tmp_path):
    script = ["<think>", "So", "<tool_call>", '{"name": "clock", "arguments": {}}', "</tool_call>"]
    model = scripted_model(tmp_path / "m.gguf", script, real_template("Qwen-Qwen3-0.6B"))
    conversation = Conversation([Message("user", ["Time?"])], [Tool("clock")])
    [reply] = session.together([ChatRequest(Target(str(model)), conversation, max_tokens=300)])
    assert ([call.name for call in reply.message.calls], reply.done.finish) == (
        ["clock"],
        "tool_calls",
    )


def test_a_reply_with_nothing_in_it_is_logged(session, tmp_path, caplog):
    model = scripted_model(tmp_path / "m.gguf", [" "], cues={"Add": ["Seven"]})
    session.ask(model, "Add")
    session.ask(model, "Add", stop=["Seven"])
    assert "without an answer" not in caplog.text
    session.ask(model, "Hi")
    assert "without an answer" in caplog.text
