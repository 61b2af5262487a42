"""Every real chat template in llama.cpp's source distribution."""

import json
import os
import re
from datetime import date
from functools import partial
from itertools import zip_longest
from pathlib import Path

import pytest
from jinja2 import Environment
from jinja2.ext import loopcontrols
from msgspec.structs import replace

from fireside.templates.conversation import Call, Conversation, Image, Message, Tool
from fireside.templates.errors import TemplateError
from fireside.templates.events import CallStarted, Text
from fireside.templates.prompt import PromptImage, SpecialTokens
from fireside.templates.rendering.probe import template_variables
from fireside.templates.reply import fold
from fireside.templates.sandbox.environment import compile_template, run_template
from tests.support.sources import real_template, template_names
from tests.templates.helpers import (
    CLOCK,
    WEATHER,
    ask,
    events_of,
    parse,
    render_text,
    say,
    template,
    text_of,
    tokens_of,
)

SNAPSHOT = Path(__file__).with_name("detected_formats.tsv")
# They prepare text for a speech or music model, with functions that only llama-tts has.
SPEECH = [name for name in template_names() if name.endswith("-tts")]
TRANSLATOR = "google-translategemma-4b-it"
NAMES = [name for name in template_names() if name not in (*SPEECH, TRANSLATOR)]
# Unless `enable_thinking` is set, these close the thinking block before it starts.
SWITCHED_ON = [
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use",
    "Qwen-QwQ-32B",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
]
ARGUMENTS = {
    "city": "Tromsø\n<b> & more",
    "zip": "9008",
    "days": 3,
    "metric": True,
    "hours": [6, 18],
    "near": {"name": "fjord", "km": 1.5},
}
QUESTION = say("user", "Weather?")


def round_trips(name):
    """Whether a call in the history, as the prompt spells it, is read back as the same call."""
    chat = template(name)
    conversation = Conversation([QUESTION], [WEATHER], think=False)
    call = Message("assistant", calls=[Call("call_1", "weather", json.dumps(ARGUMENTS))])
    result = say("tool", "18 C", call_id="call_1")
    whole = render_text(chat, QUESTION, call, result, tools=[WEATHER], think=False)
    prompt = chat.render(conversation)
    # If the two prompts diverge in the middle of a tag, the reply starts with that tag.
    shared = next(n for n, (a, b) in enumerate(zip_longest(whole, text_of(prompt))) if a != b)
    start = len(re.sub(r"<[^<>]*$", "", whole[:shared]))
    events = events_of(chat.parser(conversation, prompt, []), tokens_of(whole[start:]))
    kinds = [type(event) for event in events]
    found = [(call.name, json.loads(call.arguments)) for call in fold(events).message.calls]
    # Command R+ ends every prompt with instructions, so its turn's header is in the reply.
    return found == [("weather", ARGUMENTS)] and (
        Text not in kinds[: kinds.index(CallStarted)] or "command-r-plus" in name
    )


@pytest.mark.parametrize("name", NAMES)
def test_the_prompt_is_what_plain_jinja_renders(name):
    """Neither the sandbox's metering nor the reshaping of turns changes an ordinary chat."""
    plain = Environment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
    plain.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    plain.filters["from_json"] = json.loads
    plain.globals["strftime_now"] = date.today().strftime
    source = re.sub(r"(\{%-? *(?:end)?)generation\b", r"\1with", real_template(name))
    roles = ["user", "assistant", "user", "assistant", "user"]
    turns = [{"role": role, "content": f"text {n}"} for n, role in enumerate(roles)]
    chat = template(name)
    prompt = render_text(chat, *[say(turn["role"], turn["content"]) for turn in turns])
    if "K2-Horizon" in name:
        turns = [turn | {"reasoning_content": ""} for turn in turns]
    switch = {"enable_thinking": True} if name in SWITCHED_ON else {}
    expected = plain.from_string(source).render(
        template_variables(chat.caps, SpecialTokens("<s>", "</s>"), turns, [], switch)
    )
    # This template leaves the start of the reply's first message to the model.
    assert prompt == expected + ("<|message_model|>" if "Inkling-2" in name else "")


@pytest.mark.parametrize("name", NAMES)
def test_every_message_reaches_the_prompt(name):
    roles = ["system", "system", "assistant", "user", "user", "assistant", "system", "user"]
    prompt = render_text(template(name), *[say(role, f"text-{n}") for n, role in enumerate(roles)])
    assert sorted(re.findall(r"text-\d", prompt)) == [f"text-{n}" for n in range(len(roles))]


@pytest.mark.parametrize("name", NAMES)
def test_a_tool_loop_reaches_the_prompt(name):
    calls = [Call("call_a", "weather", '{"city": "Oslo"}'), Call("call_b", "clock", "")]
    messages = [
        say("system", "Be brief"),
        QUESTION,
        say("assistant", "Checking.", calls=calls, thinking="Two calls"),
        say("tool", "18 C", call_id="call_a"),
        say("tool", "Noon", call_id="call_b"),
    ]
    for more in [[], [say("user", "Thanks")], [say("assistant", "Mild"), say("user", "Thanks")]]:
        prompt = render_text(template(name), *messages, *more, tools=[WEATHER, CLOCK])
        for text in ["Be brief", "Get the weather", "Oslo", "18 C", "Noon"]:
            assert text in prompt
        assert '\\"city\\"' not in prompt


@pytest.mark.parametrize("name", NAMES)
def test_a_final_system_message_is_rendered_before_the_generation_prompt(name):
    """Claude Code ends its requests with one."""
    chat, call = template(name), Call("call_a", "weather", '{"city": "Oslo"}')
    loop = [Message("assistant", calls=[call]), say("tool", "18 C", call_id=call.id)]
    for messages in [[QUESTION], [QUESTION, *loop]]:
        plain = render_text(chat, *messages, say("user", "Be brief"), tools=[WEATHER])
        prompt = render_text(chat, *messages, say("system", "Be brief"), tools=[WEATHER])
        assert "Get the weather" in prompt
        assert prompt.partition("Be brief")[2][-7:] == plain[-7:]


@pytest.mark.parametrize("name", NAMES)
def test_untyped_and_union_parameters_render(name):
    properties = {
        "plain": {"type": "string"},
        "optional": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
        "either": {"type": ["integer", "null"]},
        "anything": {},
        "list": {"type": "array"},
        "shared": {"$ref": "#/$defs/Unit"},
    }
    tool = Tool("odd", "", {"properties": properties, "$defs": {"Unit": {"enum": ["C", "F"]}}})
    assert "optional" in render_text(template(name), QUESTION, tools=[tool])


@pytest.mark.parametrize("name", NAMES)
def test_images_keep_their_position(name):
    content = ["Before", Image(b"one"), "between", Image(b"two")]
    prompt = template(name).render(Conversation([Message("user", content)]))
    assert [p.data for p in prompt.parts if isinstance(p, PromptImage)] == [b"one", b"two"]
    assert "Before<image>between<image>" in text_of(prompt)


@pytest.mark.parametrize("name", NAMES)
def test_thinking_is_separated_from_the_answer(name):
    chat, conversation = template(name), ask(think=True)
    prompt = chat.render(conversation)
    thought = prompt.thought
    if thought is None:
        assert not chat.thinks
        return
    assert thought.open
    style = thought.style
    replies = [f"add{thought.before_closer}{style.closer}{thought.after_closer}Seven"]
    # If the template renders thinking blocks, parse its own rendering too.
    turn = {"role": "assistant", "content": "Seven", "reasoning_content": "add", "thinking": "add"}
    variables = {"messages": [{"role": "user", "content": "?"}, turn], "enable_thinking": True}
    variables |= {"bos_token": "", "eos_token": "", "thinking": True, "tools": []}
    whole = run_template(compile_template(real_template(name)), variables)
    spelled = re.search(r"(?s)\s*add(?!.*add).*Seven$", whole[: whole.rfind("Seven") + 5])
    if spelled and style.closer in spelled[0][-80:]:
        replies.append(spelled[0])
    for reply in replies:
        message = parse(chat, reply, conversation)
        assert (message.thinking, message.text) == ("add", "Seven")

    off = chat.render(replace(conversation, think=False))
    assert not off.thought.open and not off.thought.allowed
    assert not text_of(off).rstrip().endswith(style.opener)


@pytest.mark.parametrize("name", NAMES)
def test_every_effort_renders(name):
    for effort in ["none", "minimal", "medium", "xhigh"]:
        assert "Weather?" in render_text(template(name), QUESTION, effort=effort)


@pytest.mark.parametrize("name", NAMES)
def test_calls_round_trip(name):
    assert round_trips(name)
    assert template(name).caps.renders_calls or "tool_calls" not in real_template(name)


@pytest.mark.parametrize("name", SWITCHED_ON)
def test_a_thinking_model_thinks_unless_it_is_told_not_to(name):
    chat = template(name)
    on = render_text(chat, QUESTION, think=True)
    assert render_text(chat, QUESTION) in (on, on.removesuffix(chat.style.opener))
    off = render_text(chat, QUESTION, think=False)
    assert chat.style.closer in off.partition(QUESTION.text)[2]


def test_a_translator_takes_its_languages_from_the_request():
    chat, languages = template(TRANSLATOR), {"source_lang_code": "de", "target_lang_code": "fr"}
    turns = [say("user", "Hallo"), say("assistant", "Salut"), say("user", "Danke")]
    prompt = render_text(chat, *turns, variables=languages)
    assert "German text into French:\n\n\nDanke" in prompt and "Salut" in prompt
    with pytest.raises(TemplateError, match="needs source_lang_code and target_lang_code"):
        chat.render(ask())


@pytest.mark.parametrize("name", SPEECH)
def test_a_template_for_speech_is_refused(name):
    assert "tts_norm_" in real_template(name)
    with pytest.raises(TemplateError):
        template(name).render(ask())


def test_the_detected_formats_match_the_snapshot():
    """Run with UPDATE_SNAPSHOT=1 to rewrite it."""
    rows = [("template", "thinking format", "tool call format", "calls are written by")]
    for name in NAMES:
        chat = template(name)
        thinking = chat.style.name if chat.thinks else "none"
        calls = chat.caps.call_format.name if chat.native_tools else "generic"
        writer = "the template" if chat.caps.renders_calls else "fireside"
        rows.append((name, thinking, calls, writer))
    table = "".join("\t".join(row) + "\n" for row in rows)
    if os.environ.get("UPDATE_SNAPSHOT"):
        SNAPSHOT.write_text(table, encoding="utf-8")
    assert table == SNAPSHOT.read_text(encoding="utf-8")
