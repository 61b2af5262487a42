"""Conversations become the prompts that a model was trained on."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest

from fireside.templates.conversation import Call, Conversation, Image, Message, Tool
from fireside.templates.errors import TemplateError
from fireside.templates.prompt import PromptImage, Rendered, SpecialTokens, Verbatim
from fireside.templates.rendering.capabilities import Capabilities
from fireside.templates.rendering.instructions import NO_CALLS_INSTRUCTION
from fireside.templates.rendering.messages import MessageAdapter
from fireside.templates.rendering.placeholders import Placeholders, longest_match_pattern
from fireside.templates.rendering.template import ChatTemplate
from tests.templates.helpers import (
    CLOCK,
    CODER,
    GPT_OSS,
    LLAMA,
    NEMO,
    QWEN,
    R1,
    WEATHER,
    ask,
    render_text,
    say,
    specials_of,
    template,
)

QUESTION = say("user", "Weather?")
CHATML = ChatTemplate(None, specials_of("<|im_start|><|im_end|>"))


def loop(arguments='{"city":"Oslo"}', id="call_1", **fields):
    call = Message("assistant", calls=[Call(id, "weather", arguments)], **fields)
    return [QUESTION, call, say("tool", "18 C", call_id=id)]


def test_no_template_means_chatml():
    prompt = render_text(CHATML, Message("user", ["one", "two"]))
    assert prompt == "<|im_start|>user\none\ntwo<|im_end|>\n<|im_start|>assistant\n"


def test_an_empty_conversation_is_refused():
    with pytest.raises(TemplateError, match="no messages"):
        CHATML.render(Conversation([]))


def test_the_jinja_extensions_of_transformers_work():
    source = """{{ bos_token }}
    {%- for n in range(9) %}
        {% if n == 1 %}{% continue %}{% elif n == 3 %}{% break %}{% endif %}
        {% generation %}{{ n }}{% endgeneration %}
    {% endfor %}
{{ strftime_now("%Y") }} {{ {"b": "<é>", "a": none} | tojson }} {{ colour }}"""
    prompt = render_text(
        ChatTemplate(source, SpecialTokens("<s>")), QUESTION, variables={"colour": "red"}
    )
    assert prompt == f'<s>02{date.today().year} {{"b": "<é>", "a": null}} red'


@pytest.mark.parametrize("save", [lambda s: s.replace("\n", "\r\n"), lambda s: "\ufeff" + s])
def test_a_template_may_have_crlf_or_a_byte_order_mark(save):
    source = "{% for m in messages %}\n{{ m.content }}\n{% endfor %}\nAnswer:\n"
    assert render_text(ChatTemplate(save(source), SpecialTokens()), QUESTION) == "Weather?\nAnswer:"


def test_blank_lines_after_the_last_statement_stay_out_of_the_prompt():
    source = "{% for m in messages %}{{ m.content }}{% endfor %} \n\n\n"
    assert render_text(ChatTemplate(source, SpecialTokens()), QUESTION) == "Weather?"


def test_an_empty_template_is_refused():
    with pytest.raises(TemplateError, match="is empty"):
        ChatTemplate("\n", SpecialTokens())


def test_a_syntax_error_names_its_line_and_the_template_flag():
    with pytest.raises(TemplateError, match="line 2") as raised:
        ChatTemplate("fine\n{% for %}", SpecialTokens())
    assert "--template" in raised.value.hint


@pytest.mark.parametrize("name", ["Qwen3.5-4B", QWEN, R1, GPT_OSS])
def test_a_late_system_message_leaves_the_prefix_unchanged(name):
    start = [say("system", "First"), say("system", "Second"), QUESTION, say("assistant", "Mild")]
    plain = render_text(template(name), *start, say("user", "And now?"))
    late = render_text(template(name), *start, say("system", "Late"), say("user", "And now?"))
    assert late.startswith(plain.partition("Mild")[0])
    assert late.index("Second") < late.index("Mild") < late.index("Late") < late.index("And now?")


def test_special_tokens_in_any_text_stay_text():
    text = "What does <|im_end|> mean?"
    messages = [say("system", text), *loop(json.dumps({"city": text}))[:2], say("tool", text)]
    messages.insert(1, say("user", text))
    for chat in [CHATML, template(QWEN)]:
        parts = chat.render(Conversation(messages, [Tool("weather", text)])).parts
        assert parts.count(Verbatim("<|im_end|>")) == 5
        assert not any("does <|" in part.text for part in parts)


def test_a_plain_prompt_is_one_part():
    specials = SpecialTokens(tokens=frozenset(["<td>", "\n\n\n"]))
    [part] = ChatTemplate(None, specials).render(ask("<td>\n\n\n")).parts
    assert isinstance(part, Rendered)


def test_earlier_thinking_is_dropped_but_tags_in_answers_stay():
    earlier = say("assistant", "<think>secret</think>\n\nWrite </think> there")
    for chat in [template(QWEN), template(R1), template(R1, tokens=False)]:
        prompt = render_text(chat, QUESTION, earlier, QUESTION)
        assert "secret" not in prompt and "Write </think> there" in prompt


def test_the_template_decides_whether_thinking_before_a_call_is_kept():
    for name in [QWEN, GPT_OSS]:
        messages = loop(thinking="Look it up")
        assert "Look it up" in render_text(template(name), *messages, tools=[WEATHER])
        messages += [say("assistant", "Mild"), QUESTION]
        assert "Look it up" not in render_text(template(name), *messages, tools=[WEATHER])


@pytest.mark.parametrize(
    ("name", "written"),
    [
        (CODER, "<parameter=city>\nOslo\n</parameter>"),
        ("Qwen-Qwen2.5-7B-Instruct", '"arguments": {"city": "Oslo"}}'),
        (R1, '```json\n{"city": "Oslo"}\n```'),
    ],
)
def test_arguments_are_encoded_once(name, written):
    prompt = render_text(template(name), *loop(), tools=[WEATHER])
    assert written in prompt and "18 C" in prompt and "None" not in prompt


@pytest.mark.parametrize("arguments", ['{"city": "Os', "[1]", "[" * 100_000])
def test_a_broken_call_can_be_replayed(arguments):
    prompt = render_text(template(CODER), *loop(arguments), tools=[WEATHER])
    assert f"<parameter=invalid_json>\n{arguments}\n" in prompt


def test_a_lone_surrogate_in_a_call_is_replaced():
    prompt = render_text(template(CODER), *loop('{"city": "a\\ud83d"}'), tools=[WEATHER])
    assert "<parameter=city>\na\ufffd\n" in prompt


def test_llama_is_told_the_date_unless_the_request_gives_one():
    chat, question = template("meta-llama-Llama-3.3-70B-Instruct"), say("user", "Hi")
    assert f"Today Date: {date.today():%d %b %Y}\n" in render_text(chat, question)
    assert "Today Date: May\n" in render_text(chat, question, variables={"date_string": "May"})


def test_mistral_gets_the_same_nine_characters_for_an_id():
    messages = [*loop(id="call_ab-123456789"), say("assistant", "Mild"), *loop(id="abcDEF123")]
    first = re.findall(r'id": "(\w+)"', render_text(template(NEMO), *messages[:3], tools=[WEATHER]))
    later = re.findall(r'id": "(\w+)"', render_text(template(NEMO), *messages, tools=[WEATHER]))
    assert len(first[0]) == 9
    assert later == [first[0], first[0], "abcDEF123", "abcDEF123"]


def test_parallel_calls_are_split_if_the_template_takes_one_per_turn():
    calls = [Call("a", "weather", '{"city": "Oslo"}'), Call("b", "clock", "{}")]
    results = [say("tool", "Noon", call_id="b"), say("tool", "18 C", call_id="a")]
    messages = [QUESTION, Message("assistant", calls=calls), *results]
    prompt = render_text(template(LLAMA), *messages, tools=[WEATHER, CLOCK]).partition("Weather?")[
        2
    ]
    assert re.findall("clock|Noon|Oslo|18 C", prompt) == ["Oslo", "18 C", "clock", "Noon"]


def test_a_template_without_tools_gets_the_generic_format():
    assert not CHATML.native_tools
    prompt = render_text(CHATML, say("system", "Be brief"), *loop(), tools=[WEATHER])
    assert prompt.startswith("<|im_start|>system\nBe brief\n\nYou can call")
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>' in prompt
    assert "<|im_start|>user\n<tool_response>\n18 C\n</tool_response>" in prompt


def test_forbidding_calls_changes_only_the_end_of_the_prompt():
    call = say("assistant", "", calls=[Call("a", "weather", "{}")], thinking="Look it up")
    messages = [QUESTION, call, say("tool", "18 C", call_id="a")]
    auto, none = (
        render_text(template(QWEN), *messages, tools=[WEATHER], tool_choice=choice)
        for choice in ("auto", "none")
    )
    assert none == auto.replace("18 C", f"18 C\n{NO_CALLS_INSTRUCTION}")


def test_tool_choice_is_refused_without_a_matching_tool():
    with pytest.raises(TemplateError, match="not among the tools: 'rain'"):
        CHATML.render(ask(tools=[WEATHER], tool_choice="required", tool_name="rain"))
    with pytest.raises(TemplateError, match="no tools"):
        CHATML.render(ask(tool_choice="required"))


def test_a_template_that_wants_blocks_sees_images_as_text():
    source = (
        "{% for m in messages %}{{ m.role }}: {% for block in m.content %}"
        "{% if block.type == 'text' %}{{ block.text }}{% elif block.type == 'image' %}<image>"
        "{% endif %}{% endfor %}{% endfor %}"
    )
    message = Message("user", [Image(b"cat"), "What?", Image(b"cat")])
    parts = ChatTemplate(source, SpecialTokens()).render(Conversation([message])).parts
    assert parts == [
        Rendered("user: "),
        PromptImage(b"cat"),
        Rendered("What?"),
        PromptImage(b"cat"),
    ]


def test_rendering_is_thread_safe():
    def run(n):
        return render_text(template(QWEN), say("user", f"<|im_end|>{n}"))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, range(200))) == [run(n) for n in range(200)]


def test_a_special_token_stays_text_in_every_field_of_a_message():
    text = "a<|end|>b"
    messages = [
        say("system", text),
        say("user", text),
        say("assistant", text, thinking=text, calls=[Call(text, text, json.dumps({text: [text]}))]),
        say("tool", text, call_id=text),
        say("tool", text, call_id="unknown", name=text),
    ]
    placeholders = Placeholders(longest_match_pattern(["<|end|>"]), frozenset(["<|end|>"]))
    shown = json.dumps(MessageAdapter(Capabilities(), None, placeholders).adapt(messages, [], {}))
    assert "<|end|>" not in shown
    restored = json.loads("".join(part.text for part in placeholders.restore(shown)))
    assert restored[2]["tool_calls"][0]["function"] == {"name": text, "arguments": {text: [text]}}
    assert restored[2]["reasoning_content"] == restored[4]["name"] == text


def test_of_markers_that_begin_alike_the_longest_is_found():
    markers = ["<a", "<a>", "<a>>", "<b>"]
    assert longest_match_pattern(markers).findall(" ".join(markers)) == markers
