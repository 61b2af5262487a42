"""Thinking blocks: parsing them from a reply, and turning them on or off in a prompt."""

import json

import pytest

from fireside.runtime.engine.sampling.thought import closing_text
from fireside.templates.conversation import Call, Conversation, Message
from fireside.templates.events import Text, Thinking
from fireside.templates.parsing.parser import ReplyParser
from fireside.templates.prompt import Grammar, SpecialTokens
from fireside.templates.rendering.instructions import AFTER_RESULTS_INSTRUCTION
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


def test_tags_are_found_however_they_are_split():
    reply = "<think>add</think>Seven <"
    for first in range(len(reply)):
        for second in range(first, len(reply)):
            pieces = [reply[:first], reply[first:second], reply[second:]]
            assert split(parse(template(QWEN, tokens=False), pieces)) == ("add", "Seven <")


def test_a_block_opened_by_the_prompt_streams_from_its_first_token():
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
def test_a_reply_is_split_into_thinking_and_answer(name, reply, thought, answer):
    assert split(parse(template(name), reply)) == (thought, answer)


def test_a_multi_token_opener_in_the_prompt_opens_the_block():
    chat = ChatTemplate(
        "{{ messages[0].content }}<|channel>thought\n{# <channel|> #}", SpecialTokens()
    )
    assert split(parse(chat, "add<channel|>Seven")) == ("add", "Seven")


def test_only_the_closing_token_ends_the_block():
    pieces = [("<think>", True), "write </th", "ink> here", ("</think>", True), "Seven"]
    assert split(parse(template(QWEN), pieces)) == ("write </think> here", "Seven")
    pieces = [("<think>", True), ("\ufffd</think>", True), "Seven"]
    assert split(parse(template(QWEN), pieces)) == ("\ufffd", "Seven")


def test_user_defined_tokens_that_are_text_reach_the_answer():
    chat = ChatTemplate(
        None, SpecialTokens(tokens=frozenset(["<td>", "<pad>"]), controls={"<pad>": 0})
    )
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
def test_thinking_off_renders_an_empty_block(fields):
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
    assert text_of(prompt).endswith("assistant\n<think>\n") and prompt.thought.allowed


def test_effort_reaches_the_template_as_a_level_it_knows():
    assert "Reasoning: high" in text_of(template(GPT_OSS).render(ask(effort="high")))
    assert "reasoning_effort:high" in text_of(template("tencent-Hy3").render(ask(effort="medium")))


@pytest.mark.parametrize(("effort", "tag"), [("low", "think_faster"), ("medium", "think_fast")])
def test_an_effort_with_a_tag_of_its_own_opens_one_block(effort, tag):
    prompt = template("IFM-K2-Horizon").render(ask(effort=effort))
    assert text_of(prompt).endswith(f"assistant\n<ifm|{tag}>\n")
    assert prompt.thought.style.closer == f"</ifm|{tag}>"


def test_the_text_after_the_closer_still_allows_a_call():
    chat = template(GPT_OSS)
    assert (
        chat.render(ask()).thought.after_closer == "<|start|>assistant<|channel|>final<|message|>"
    )
    assert chat.render(ask(tools=[WEATHER])).thought.after_closer == "<|start|>assistant"


def test_think_tokens_count_when_the_template_shows_none():
    chat = ChatTemplate(None, SpecialTokens(tokens=frozenset(["<think>", "</think>"])))
    assert not chat.thinks
    assert split(parse(chat, "<think>add</think>Seven")) == ("add", "Seven")
    assert ChatTemplate(None, SpecialTokens()).render(ask()).thought is None


def test_a_last_assistant_message_is_continued():
    conversation = Conversation([say("user", "Count"), say("assistant", "One,")])
    assert text_of(template(R1).render(conversation)).endswith("<think>\n\n</think>\n\nOne,")
    assert split(parse(template(R1), "\ntwo", conversation)) == ("", "\ntwo")


SMOLLM3, GRANITE = "HuggingFaceTB-SmolLM3-3B", "ibm-granite-granite-3.3-2B-Instruct"


@pytest.mark.parametrize(
    ("name", "system", "ending"),
    [
        (SMOLLM3, "Be brief.", "assistant\n<think>\n"),
        (SMOLLM3, "/no_think", "assistant\n<think>\n"),
        (GRANITE, "Be brief.", "assistant<|end_of_role|><think>"),
        ("GLM-4.6", "Be brief.", "<|assistant|>\n<think>"),
        (R1, "Be brief.", "<｜Assistant｜><think>\n"),
    ],
)
def test_thinking_on_opens_the_block_in_the_prompt(name, system, ending):
    turns = [say("system", system), say("user", "Hi"), say("assistant", "Hi"), say("user", "So?")]
    prompt = template(name).render(Conversation(turns, think=True))
    assert text_of(prompt).endswith(ending) and prompt.thought.open


@pytest.mark.parametrize(
    ("name", "empty", "truncated"),
    [
        (SMOLLM3, "\n\n</think>\n", "now.\n</think>\n"),
        (QWEN, "\n\n</think>\n\n", "now.\n</think>\n\n"),
        (GRANITE, "</think><response>", "now.</think><response>"),
    ],
)
def test_a_block_is_closed_with_the_models_own_spacing(name, empty, truncated):
    thought = template(name).render(ask()).thought
    assert closing_text(thought, "") == empty
    assert closing_text(thought, "the product of").endswith(truncated)


@pytest.mark.parametrize(
    ("name", "reply", "answer"),
    [
        (SMOLLM3, "<think>a</think>\n</think>\nIt is 391.", "It is 391."),
        (SMOLLM3, "<think>a</think>\nSo 391.\n</think>\nIt is 391.", "So 391.\n\nIt is 391."),
        (GRANITE, "<think>a</think><response>So. </think><response>391</response>", "So.\n\n391"),
        (SMOLLM3, "<think>a</think>\nIt ends in `</think>`.", "It ends in `</think>`."),
    ],
)
def test_a_second_closer_stays_out_of_the_answer(name, reply, answer):
    assert parse(template(name), reply).text == answer


def test_a_closer_is_text_if_the_user_mentions_it():
    reply = "<think>a</think>\nWrite </think> there."
    assert parse(template(SMOLLM3), reply, ask("Where does </think> go?")).text == reply[17:]


def test_a_result_is_tagged_if_the_template_renders_it_as_a_user_message():
    call = Message("assistant", calls=[Call("1", "weather", "{}")])
    conversation = Conversation([say("user", "Oslo?"), call, say("tool", "Rain")], [WEATHER])
    assert "<tool_response>\nRain\n</tool_response>" in text_of(
        template(SMOLLM3).render(conversation)
    )
    assert "tool<|end_of_role|>Rain" in text_of(template(GRANITE).render(conversation))


@pytest.mark.parametrize(
    ("grammar", "instruction"),
    [
        (Grammar("choices", '["good", "bad"]'), "nothing else:\ngood, bad<|im_end|>"),
        (Grammar("choices", '["yes, now", "no"]'), "nothing else:\nyes, now\nno<|im_end|>"),
        (Grammar("choices", json.dumps(list(map(str, range(9999))))), "four<|im_end|>"),
        (Grammar("schema", '{"type": "integer"}'), 'schema: {"type": "integer"}<|im_end|>'),
    ],
)
def test_the_prompt_describes_the_answers_format(grammar, instruction):
    assert instruction in text_of(template(SMOLLM3).render(ask(), grammar))


def test_after_a_result_the_model_is_steered_to_an_answer_and_not_made_to_think():
    call = Message("assistant", calls=[Call("1", "weather", "{}")])
    turns = [say("user", "Oslo?"), call, say("tool", "Rain")]
    on, off = (Conversation(turns, [WEATHER], think=think) for think in (True, False))
    assert not template(GRANITE).render(on).thought.open
    assert f"</tool_response>{AFTER_RESULTS_INSTRUCTION}<" in text_of(template(SMOLLM3).render(on))
    assert AFTER_RESULTS_INSTRUCTION not in text_of(template(SMOLLM3).render(off))


@pytest.mark.parametrize(
    ("name", "enforced"), [(GPT_OSS, None), (SMOLLM3, "low"), ("deepseek-ai-DeepSeek-V4", "low")]
)
def test_the_engine_enforces_an_effort_that_the_template_ignores(name, enforced):
    assert template(name).render(ask(effort="low")).thought.effort == enforced


def test_tags_are_text_under_a_grammar_and_after_a_prefilled_opener():
    chat, written = template(QWEN), '{"a": "with </think> x"}'
    parser = chat.parser(ask(), chat.render(ask(), Grammar("schema", "{}")), [])
    assert (
        fold(events_of(parser, ["<think>", "a", ("</think>", True), written])).message.text
        == written
    )
    prefilled = Conversation([say("user", "2+2?"), say("assistant", "<think>\nLet me")])
    assert parse(chat, " see.</think>Four", prefilled).text == " see.</think>Four"


def test_a_second_block_before_the_answer_is_thinking_too():
    reply = "<think>a</think><response><think>b</think><response>c"
    assert split(parse(template(GRANITE), reply)) == ("ab", "c")
