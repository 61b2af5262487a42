"""Tool calls are read from a reply as they stream."""

import json
import random
from contextlib import suppress

import pytest

from fireside.templates.conversation import Tool
from fireside.templates.dialects import CALL_FORMS, THOUGHT_STYLES
from fireside.templates.events import CallArguments, CallStarted
from fireside.templates.parsing.calls import fill, split_call, write_arguments, write_calls
from fireside.templates.parsing.literals import GEMMA_QUOTE
from fireside.templates.parsing.parser import ReplyFormat, ReplyParser
from fireside.templates.reply import fold
from tests.templates.helpers import (
    CLOCK,
    CODER,
    GEMMA,
    GPT_OSS,
    LLAMA,
    QWEN,
    WEATHER,
    ask,
    calls_of,
    events_of,
    parse,
    template,
    tokens_of,
)

TOOLS = [WEATHER, CLOCK]
OSLO = '{"city": "Oslo"}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>'
every_form = pytest.mark.parametrize("form", CALL_FORMS, ids=lambda form: form.name)


def parser_for(form, style=None, stop=()):
    return ReplyParser(ReplyFormat(style, form=form, tools=TOOLS), list(stop))


def pieces_of(text, chance):
    cuts = sorted(chance.sample(range(len(text) + 1), chance.randint(0, len(text))))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@pytest.mark.parametrize(
    ("name", "reply", "text", "calls"),
    [
        (QWEN, f"Checking.\n{CALL}\n", "Checking.", [("weather", OSLO)]),
        (QWEN, f"<think>{CALL}</think>No", "No", []),
        (QWEN, f"<think>I will look.\n{CALL}", "", [("weather", OSLO)]),
        (QWEN, f"<think>Perhaps {CALL} No, better not.", "", []),
        (QWEN, f"<think>{CALL.replace('Oslo', 'Rome')} No: {CALL}\n", "", [("weather", OSLO)]),
        (GEMMA, "<|channel>thought\nGo<|tool_call>call:clock{}<tool_call|>", "", [("clock", "{}")]),
        (QWEN, CALL.removesuffix("</tool_call>"), "", [("weather", OSLO)]),
        (QWEN, CALL.replace("}}", "}"), "", [("weather", OSLO)]),
        (QWEN, '<tool_call>{"name":"clock"}</tool_call>', "", [("clock", "{}")]),
        (QWEN, '<tool_call>{"arguments":{"a":1},"name":"x"}</tool_call>', "", [("x", '{"a":1}')]),
        (QWEN, CALL.replace(OSLO, json.dumps(OSLO)), "", [("weather", OSLO)]),
        (QWEN, "Use a <tool_call> tag. ", "Use a <tool_call> tag. ", []),
        (CODER, "<function=clock>\n</function>\n</tool_call>", "", [("clock", "{}")]),
        (LLAMA, '{"name": "Bob", "age": 7}', '{"name": "Bob", "age": 7}', []),
        (LLAMA, f'<|python_tag|>{{"name":"weather","parameters":{OSLO}}}', "", [("weather", OSLO)]),
        (
            GPT_OSS,
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
            "<|channel|>commentary<|message|>Checking.<|end|><|start|>assistant"
            f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}",
            "Checking.",
            [("weather", OSLO)],
        ),
        (
            GEMMA,
            '<|tool_call>call:a-b{x:[<|"|>"\\<|"|>,{y z:null}],n:-1.5e3}<tool_call|>',
            "",
            [("a-b", r'{"x": ["\"\\", {"y z": null}], "n": -1.5e3}')],
        ),
        (
            "LFM2.5-VL",
            r"<|tool_call_start|>[f(a='it\'s\n\d', b=(1, None,), c=True,), g()]<|tool_call_end|>",
            "",
            [("f", r'{"a": "it' + r"""'s\n\\d", "b": [1, null], "c": true}"""), ("g", "{}")],
        ),
    ],
)
def test_replies(name, reply, text, calls):
    message = parse(template(name), reply, ask(tools=TOOLS))
    assert (message.text, calls_of(message)) == (text, calls)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, " 7\n", " 7\n"),
        ({"$ref": "#/$defs/Code"}, "7", "7"),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": "number"}, "7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "object"}, "{'a': True}", {"a": True}),
        ({}, "[1]", [1]),
        ({}, "NaN", "NaN"),
        ({}, "1,000", "1,000"),
    ],
)
def test_the_schema_types_an_unquoted_value(schema, written, value):
    tool = Tool("f", "", {"properties": {"x": schema}, "$defs": {"Code": {"enum": ["7"]}}})
    reply = f"<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>"
    [call] = parse(template(CODER), reply, ask(tools=[tool])).calls
    assert json.loads(call.arguments) == {"x": value}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('{"city": "a\nb\tc"}', {"city": "a\nb\tc"}),
        (r'{"city": "C:\dir \u12 \d+"}', {"city": r"C:\dir \u12 \d+"}),
        (r'{"city": "\ud83d\ude00 \ud83d."}', {"city": "\U0001f600 \ufffd."}),
        (
            "{city: 'Oslo', metric: True, hours: [1,],}",
            {"city": "Oslo", "metric": True, "hours": [1]},
        ),
        ('{"near": {"a": [1', {"near": {"a": [1]}}),
        (json.dumps('{"city": "a\nb"}'), {"city": "a\nb"}),
    ],
)
def test_slips_in_json_are_mended(written, meant):
    reply = CALL.replace(OSLO + "}", written)
    [call] = parse(template(QWEN), reply, ask(tools=TOOLS)).calls
    assert json.loads(call.arguments) == meant


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r"\x1b[0m \033[1m \xe9", "\x1b[0m \x1b[1m é"),
        (r"\U0001F600 \x22", '\U0001f600 "'),
        (r"C:\Users\xmas \1 \U00110000", r"C:\Users\xmas \1 \U00110000"),
        (r"\U0000d83d", "\ufffd"),
    ],
)
def test_a_call_written_in_python_has_pythons_escapes(written, meant):
    form = next(form for form in CALL_FORMS if form.notation == "python")
    text = write_calls(form, [("weather", {"city": "Oslo"})]).replace("Oslo", written)
    [call] = fold(events_of(parser_for(form), list(text))).message.calls
    assert json.loads(call.arguments) == {"city": meant}


@every_form
def test_a_call_that_the_model_ends_after_its_last_value_is_closed(form):
    text = write_calls(form, [("weather", {"city": "Oslo"})])
    value_end = {"tags": form.argument.partition("VALUE")[2], "gemma": GEMMA_QUOTE}
    text = text[: text.index("Oslo")] + "Oslo" + value_end.get(form.notation, '"')
    [call] = fold(events_of(parser_for(form), [text.replace("KEY", "city")])).message.calls
    assert json.loads(call.arguments) == {"city": "Oslo"}


@pytest.mark.parametrize(
    "form", [form for form in CALL_FORMS if form.notation == "tags"], ids=lambda form: form.name
)
def test_a_value_needs_no_closing_tag_and_may_hold_other_tags(form):
    chance = random.Random(form.name)

    def read(text):
        message = fold(events_of(parser_for(form), pieces_of(text, chance))).message
        return [(call.name, json.loads(call.arguments)) for call in message.calls]

    calls = [("weather", {"city": "Oslo\n", "days": 2, "zip": "7"}), ("clock", {})]
    closer = form.argument.partition("VALUE")[2].rstrip("\n")
    for keys in [["city"], ["days"], ["zip"], ["city", "days", "zip"]]:
        text = write_calls(form, calls)
        for key in keys:
            whole = write_arguments(form, {key: calls[0][1][key]})
            text = text.replace(whole, whole.replace(closer.replace("KEY", key), ""))
        assert read(text) == calls, text

    head = fill(form.argument.partition("VALUE")[0], KEY="other", TYPE="string")
    quoting = [("weather", {"city": f"a\n{head}b{split_call(form.call)[1]}c"})]
    assert read(write_calls(form, quoting)) == quoting


@every_form
def test_any_json_is_read_as_it_was_written(form):
    chance = random.Random(form.name)

    def value(depth):
        text = "".join(chance.choices("a é😀\n\t\\/'\"{}[],:=<>u0", k=chance.randint(0, 8)))
        plain = [text, chance.randint(-9, 9), 1.5e-7, True, None]
        nested = depth and [[value(depth - 1), value(depth - 1)], {"k": value(depth - 1)}]
        return chance.choice(plain + (nested or []))

    for _ in range(30):
        near = {"k": value(3)}
        text = write_calls(form, [("weather", {"near": near})])
        [call] = fold(events_of(parser_for(form), pieces_of(text, chance))).message.calls
        assert json.loads(call.arguments) == {"near": near}


def test_without_tools_a_call_is_text():
    assert parse(template(QWEN), CALL).text == CALL


@pytest.mark.parametrize("reply", [f"So.\n{CALL}", f"<think>{CALL}</think>So.{CALL}More"])
def test_a_call_that_is_not_allowed_ends_the_reply_unseen(reply):
    message = parse(template(QWEN), reply, ask(tools=TOOLS, tool_choice="none"))
    assert (message.text, message.calls) == ("So.", [])


def test_stop_strings_do_not_cut_arguments():
    assert calls_of(parse(template(QWEN), CALL, ask(tools=TOOLS), ["Oslo"])) == [("weather", OSLO)]


def test_a_second_call_ends_a_reply_that_may_hold_one():
    chat, conversation = template(QWEN), ask(tools=TOOLS, parallel_calls=False)
    parser = chat.parser(conversation, chat.render(conversation), [])
    assert len(fold(events_of(parser, tokens_of(f"{CALL}\n{CALL}"))).message.calls) == 1
    assert parser.called and parser.stop == ""


@every_form
def test_calls_are_read_back_however_they_are_split(form):
    chance = random.Random(form.name)
    calls = [("weather", {"city": 'a"\\ {é}\n<b', "hours": [1, 2], "zip": "7"}), ("clock", {})]
    calls = calls[: 1 if form.between is None else 2]
    for _ in range(20):
        message = fold(
            events_of(parser_for(form), pieces_of(write_calls(form, calls), chance))
        ).message
        assert [(call.name, json.loads(call.arguments)) for call in message.calls] == calls
        assert len({call.id for call in message.calls}) == len(calls)
        assert message.text == ""


@every_form
def test_a_long_string_streams_after_the_name(form):
    start, end = write_calls(form, [("weather", {"city": "first@"})]).split("@")
    parser = parser_for(form)
    assert isinstance(parser.feed(start, False)[0], CallStarted)
    for _ in range(100):
        assert parser.feed(" word", False) == [CallArguments(0, " word")]
    assert "".join(event.text for event in events_of(parser, [end])) == '"}'


@every_form
def test_a_call_cut_short_never_looks_whole(form):
    arguments = {"city": "Oslo", "days": 12}
    text = write_calls(form, [("weather", arguments)])
    for end in range(len(text)):
        for call in fold(events_of(parser_for(form), [text[:end]], cut=True)).message.calls:
            with suppress(json.JSONDecodeError):
                assert json.loads(call.arguments) == arguments
                assert "12" in text[: end - 1]


@every_form
def test_noise_streams_as_it_reads_whole(form):
    """Shuffled scraps of real markers neither crash the parser nor depend on the split."""
    chance = random.Random(form.name)
    call = write_calls(form, [("weather", {"city": "Oslo", "near": {"a": [1]}})])
    for _ in range(60):
        style = chance.choice([None, *THOUGHT_STYLES])
        scraps = [call, call, "\n", " ", "text", "END", *'<>{}[]"\\,:', form.between or ""]
        scraps += [call[chance.randrange(len(call)) :], call[: chance.randrange(len(call))]] * 3
        scraps += [style.opener, style.closer, style.resume, *style.frames] * 2 if style else []
        text = "".join(chance.choices(scraps, k=chance.randint(1, 8)))
        cut = chance.random() < 0.5
        results = []
        for pieces in [[text], list(text), pieces_of(text, chance)]:
            parser = parser_for(form, style, ["END", "\n\n "])
            message = fold(events_of(parser, pieces, cut)).message
            results.append((message.thinking, message.text, calls_of(message), parser.stop))
        assert results[0] == results[1] == results[2], text


def test_a_call_in_a_thought_that_was_cut_short_is_not_made():
    message = parse(template(QWEN), f"<think>Maybe {CALL}", ask(tools=TOOLS), cut=True)
    assert not message.calls and message.thinking == f"Maybe {CALL}"


def coder_argument(schema, value, chance=None):
    """The JSON of the arguments, when Qwen3-Coder writes this value for `v`."""
    reply = f"<tool_call>\n<function=f>\n<parameter=v>\n{value}\n</parameter>\n</function>\n"
    pieces = pieces_of(reply, chance) if chance else reply
    [(_, arguments)] = calls_of(parse(template(CODER), pieces, ask(tools=[Tool("f", "", schema)])))
    return arguments


def test_a_closing_tag_within_a_value_does_not_end_it():
    xml = '<c>\n  <parameter id="x">1</parameter>\n  <parameter id="y">2</parameter>\n</c>'
    schema = {"properties": {"v": {"type": "string"}}}
    for seed in range(20):
        assert json.loads(coder_argument(schema, xml, random.Random(seed))) == {"v": xml}


TEXT = {"type": "string"}


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"v": {"anyOf": [{"anyOf": [{"not": {}}, TEXT]}, {"type": "null"}]}}},
        {"properties": {"v": {"allOf": [TEXT, {"minLength": 1}]}}},
        {"anyOf": [{"properties": {"v": TEXT}}, {"properties": {"w": TEXT}}]},
        {"additionalProperties": TEXT},
        {"properties": {"v": {"anyOf": [{"$ref": "#/properties/v"}, TEXT]}}},
    ],
)
def test_a_string_stays_one_wherever_its_schema_says_so(schema):
    assert coder_argument(schema, "3.10") == '{"v": "3.10"}'


def test_a_number_keeps_its_digits():
    schema = {"properties": {"v": {"type": "number"}}}
    assert coder_argument(schema, "12345678901234567.89") == '{"v": 12345678901234567.89}'
