"""Thoughts: reading them from a reply, and switching them in a prompt."""

import pytest

from fireside.templates.conversation import Conversation
from fireside.templates.events import Text, Thinking
from fireside.templates.parsing.parser import ReplyParser
from fireside.templates.prompt import Specials
from fireside.templates.rendering.template import ChatTemplate
from fireside.templates.reply import fold
from tests.templates.helpers import (
    GEMMA,
    GPT_OSS,
    QWEN,
    R1,
    WEATHER,
    ask,
    events_of,
    parse,
    say,
    template,
    text_of,
)


def split(message):
    return message.thinking, message.text


def test_tags_split_anywhere():
    reply = "<think>add</think>Seven <"
    for first in range(len(reply)):
        for second in range(first, len(reply)):
            pieces = [reply[:first], reply[first:second], reply[second:]]
            assert split(parse(template(QWEN, tokens=False), pieces)) == ("add", "Seven <")


def test_a_thought_opened_by_the_prompt_streams_from_its_first_token():
    chat = template(R1)
    parser = chat.parser(ask(), chat.render(ask()), [])
    assert parser.thinking
    assert parser.feed("add them", False) == [Thinking("add them")]
    assert parser.feed("</think>", True) == []
    assert not parser.thinking
    assert parser.feed("Seven", False) == [Text("Seven")]


@pytest.mark.parametrize(
    ("name", "reply", "thought", "answer"),
    [
        (QWEN, "<think>\nadd\n</think>\n\n  Seven\n", "add", "  Seven\n"),
        (
            QWEN,
            "<think>ok</think>Write <think>x</think> in it.",
            "ok",
            "Write <think>x</think> in it.",
        ),
        (QWEN, "\n<think>a\n\nb", "a\n\nb", ""),
        (QWEN, "<think></think>", "", ""),
        (QWEN, "<thi", "", "<thi"),
        (QWEN, "Se<|im_start|>ven", "", "Seven"),
        (
            GPT_OSS,
            "<|channel|>analysis<|message|>add<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Seven",
            "add",
            "Seven",
        ),
        (GPT_OSS, "<|channel|>final<|message|>Se<|message|>ven<|end|>", "", "Seven"),
        (GEMMA, "<|channel>thought\nadd<channel|>Seven", "add", "Seven"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]add[/THINK]Seven", "add", "Seven"),
        (
            "ibm-granite-granite-3.3-2B-Instruct",
            "<think>add</think><response>Seven</response>",
            "add",
            "Seven",
        ),
        ("meetkai-functionary-medium-v3.2", "all\nall\nSeven", "", "all\nSeven"),
    ],
)
def test_replies(name, reply, thought, answer):
    assert split(parse(template(name), reply)) == (thought, answer)


def test_an_opener_of_several_tokens_in_the_prompt():
    chat = ChatTemplate("{{ messages[0].content }}<|channel>thought\n{# <channel|> #}", Specials())
    assert split(parse(chat, "add<channel|>Seven")) == ("add", "Seven")


def test_only_the_closing_token_ends_a_thought():
    pieces = [("<think>", True), "write </th", "ink> here", ("</think>", True), "Seven"]
    assert split(parse(template(QWEN), pieces)) == ("write </think> here", "Seven")
    pieces = [("<think>", True), ("\ufffd</think>", True), "Seven"]
    assert split(parse(template(QWEN), pieces)) == ("\ufffd", "Seven")


def test_user_defined_tokens_that_are_text_reach_the_answer():
    chat = ChatTemplate(None, Specials(tokens=frozenset(["<td>", "<pad>"]), controls={"<pad>": 0}))
    assert parse(chat, [("<td>", True), ("<pad>", True), "7"]).text == "<td>7"


def test_a_stray_closer_is_dropped():
    assert split(parse(template(QWEN), "</think>\n\nSeven", ask(think=False))) == ("", "Seven")


def test_stop_strings_apply_to_the_answer_alone():
    message = parse(template(QWEN), "<think>finish with END</think>Seven END more", stop=["END"])
    assert split(message) == ("finish with END", "Seven ")


def test_a_raw_completion_knows_only_stop_strings():
    parser = ReplyParser.plain(["\n\n", "ab"])
    events = events_of(parser, ["\n <think>a", "a", "\n", "\nmore"])
    assert (fold(events).message.text, parser.stop) == ("\n <think>aa", "\n\n")


@pytest.mark.parametrize(
    "fields",
    [
        {"think": False},
        {"effort": "none"},
        {"variables": {"enable_thinking": False}},
        {"think": False, "variables": {"enable_thinking": True}},
    ],
)
def test_switching_off(fields):
    assert text_of(template(QWEN).render(ask(**fields))).endswith("<think>\n\n</think>\n\n")
    # This template has no switch.
    prompt = template(R1).render(ask(**fields))
    assert text_of(prompt).endswith("<think>\n\n</think>\n\n")
    assert (prompt.thought.open, prompt.thought.allowed) == (False, False)


def test_harmony_is_switched_off_by_starting_the_answer():
    prompt = template(GPT_OSS).render(ask(think=False))
    assert text_of(prompt).endswith("<|start|>assistant<|channel|>final<|message|>")


def test_the_request_beats_the_template_variable():
    prompt = template(QWEN).render(ask(think=True, variables={"enable_thinking": False}))
    assert text_of(prompt).endswith("assistant\n<think>") and prompt.thought.allowed


def test_effort_reaches_the_template_as_a_level_it_knows():
    assert "Reasoning: high" in text_of(template(GPT_OSS).render(ask(effort="high")))
    assert "reasoning_effort:high" in text_of(template("tencent-Hy3").render(ask(effort="medium")))


def test_the_bridge_leaves_room_for_a_call():
    chat = template(GPT_OSS)
    assert chat.render(ask()).thought.bridge == "<|start|>assistant<|channel|>final<|message|>"
    assert chat.render(ask(tools=[WEATHER])).thought.bridge == "<|start|>assistant"


def test_think_tokens_count_when_the_template_shows_none():
    chat = ChatTemplate(None, Specials(tokens=frozenset(["<think>", "</think>"])))
    assert not chat.thinks
    assert split(parse(chat, "<think>add</think>Seven")) == ("add", "Seven")
    assert ChatTemplate(None, Specials()).render(ask()).thought is None


def test_a_last_assistant_message_is_continued():
    conversation = Conversation([say("user", "Count"), say("assistant", "One,")])
    assert text_of(template(R1).render(conversation)).endswith("<think>\n\n</think>\n\nOne,")
    assert split(parse(template(R1), "\ntwo", conversation)) == ("", "\ntwo")
