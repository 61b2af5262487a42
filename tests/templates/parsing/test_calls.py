"""Tool calls are read from a reply as they stream."""

import json
import random
from contextlib import suppress

import pytest

from fireside.templates.conversation import Tool
from fireside.templates.dialects import THINKING_STYLES, TOOL_CALL_FORMATS
from fireside.templates.events import CallArguments, CallStarted
from fireside.templates.parsing.calls import fill_slots, format_arguments, format_calls, split_call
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
every_format = pytest.mark.parametrize("fmt", TOOL_CALL_FORMATS, ids=lambda fmt: fmt.name)


def parser_for(fmt, style=None, stop=()):
    return ReplyParser(ReplyFormat(style, call_format=fmt, tools=TOOLS), list(stop))


def split_randomly(text, rng):
    cuts = sorted(rng.sample(range(len(text) + 1), rng.randint(0, len(text))))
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
def test_a_reply_is_split_into_text_and_calls(name, reply, text, calls):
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
    ("written", "expected"),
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
def test_malformed_json_is_repaired(written, expected):
    reply = CALL.replace(OSLO + "}", written)
    [call] = parse(template(QWEN), reply, ask(tools=TOOLS)).calls
    assert json.loads(call.arguments) == expected


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (r"\x1b[0m \033[1m \xe9", "\x1b[0m \x1b[1m é"),
        (r"\U0001F600 \x22", '\U0001f600 "'),
        (r"C:\Users\xmas \1 \U00110000", r"C:\Users\xmas \1 \U00110000"),
        (r"\U0000d83d", "\ufffd"),
    ],
)
def test_a_call_written_in_python_has_pythons_escapes(written, expected):
    fmt = next(fmt for fmt in TOOL_CALL_FORMATS if fmt.notation == "python")
    text = format_calls(fmt, [("weather", {"city": "Oslo"})]).replace("Oslo", written)
    [call] = fold(events_of(parser_for(fmt), list(text))).message.calls
    assert json.loads(call.arguments) == {"city": expected}


@every_format
def test_a_call_that_the_model_ends_after_its_last_value_is_closed(fmt):
    text = format_calls(fmt, [("weather", {"city": "Oslo"})])
    value_end = {"tags": fmt.argument.partition("VALUE")[2], "gemma": GEMMA_QUOTE}
    text = text[: text.index("Oslo")] + "Oslo" + value_end.get(fmt.notation, '"')
    [call] = fold(events_of(parser_for(fmt), [text.replace("KEY", "city")])).message.calls
    assert json.loads(call.arguments) == {"city": "Oslo"}


@pytest.mark.parametrize(
    "fmt", [fmt for fmt in TOOL_CALL_FORMATS if fmt.notation == "tags"], ids=lambda fmt: fmt.name
)
def test_a_value_needs_no_closing_tag_and_may_hold_other_tags(fmt):
    rng = random.Random(fmt.name)

    def read(text):
        message = fold(events_of(parser_for(fmt), split_randomly(text, rng))).message
        return [(call.name, json.loads(call.arguments)) for call in message.calls]

    calls = [("weather", {"city": "Oslo\n", "days": 2, "zip": "7"}), ("clock", {})]
    closer = fmt.argument.partition("VALUE")[2].rstrip("\n")
    for keys in [["city"], ["days"], ["zip"], ["city", "days", "zip"]]:
        text = format_calls(fmt, calls)
        for key in keys:
            whole = format_arguments(fmt, {key: calls[0][1][key]})
            text = text.replace(whole, whole.replace(closer.replace("KEY", key), ""))
        assert read(text) == calls, text

    head = fill_slots(fmt.argument.partition("VALUE")[0], KEY="other", TYPE="string")
    quoting = [("weather", {"city": f"a\n{head}b{split_call(fmt.call)[1]}c"})]
    assert read(format_calls(fmt, quoting)) == quoting


@every_format
def test_any_json_is_read_as_it_was_written(fmt):
    rng = random.Random(fmt.name)

    def value(depth):
        text = "".join(rng.choices("a é😀\n\t\\/'\"{}[],:=<>u0", k=rng.randint(0, 8)))
        plain = [text, rng.randint(-9, 9), 1.5e-7, True, None]
        nested = depth and [[value(depth - 1), value(depth - 1)], {"k": value(depth - 1)}]
        return rng.choice(plain + (nested or []))

    for _ in range(30):
        near = {"k": value(3)}
        text = format_calls(fmt, [("weather", {"near": near})])
        [call] = fold(events_of(parser_for(fmt), split_randomly(text, rng))).message.calls
        assert json.loads(call.arguments) == {"near": near}


def test_without_tools_a_call_is_text():
    assert parse(template(QWEN), CALL).text == CALL


@pytest.mark.parametrize("reply", [f"So.\n{CALL}", f"<think>{CALL}</think>So.{CALL}More"])
def test_a_forbidden_call_ends_the_reply_and_is_not_emitted(reply):
    message = parse(template(QWEN), reply, ask(tools=TOOLS, tool_choice="none"))
    assert (message.text, message.calls) == ("So.", [])


def test_stop_strings_do_not_cut_arguments():
    assert calls_of(parse(template(QWEN), CALL, ask(tools=TOOLS), ["Oslo"])) == [("weather", OSLO)]


def test_a_second_call_ends_the_reply_when_parallel_calls_are_off():
    chat, conversation = template(QWEN), ask(tools=TOOLS, parallel_calls=False)
    parser = chat.parser(conversation, chat.render(conversation), [])
    assert len(fold(events_of(parser, tokens_of(f"{CALL}\n{CALL}"))).message.calls) == 1
    assert parser.has_calls and parser.stop == ""


@every_format
def test_calls_are_read_back_however_they_are_split(fmt):
    rng = random.Random(fmt.name)
    calls = [("weather", {"city": 'a"\\ {é}\n<b', "hours": [1, 2], "zip": "7"}), ("clock", {})]
    if fmt.separator is None:
        calls = calls[:1]
    for _ in range(20):
        message = fold(
            events_of(parser_for(fmt), split_randomly(format_calls(fmt, calls), rng))
        ).message
        assert [(call.name, json.loads(call.arguments)) for call in message.calls] == calls
        assert len({call.id for call in message.calls}) == len(calls)
        assert message.text == ""


@every_format
def test_a_long_string_streams_after_the_name(fmt):
    start, end = format_calls(fmt, [("weather", {"city": "first@"})]).split("@")
    parser = parser_for(fmt)
    assert isinstance(parser.feed(start, False)[0], CallStarted)
    for _ in range(100):
        assert parser.feed(" word", False) == [CallArguments(0, " word")]
    assert "".join(event.text for event in events_of(parser, [end])) == '"}'


@every_format
def test_a_truncated_call_never_parses_with_partial_arguments(fmt):
    arguments = {"city": "Oslo", "days": 12}
    text = format_calls(fmt, [("weather", arguments)])
    for end in range(len(text)):
        for call in fold(events_of(parser_for(fmt), [text[:end]], truncated=True)).message.calls:
            with suppress(json.JSONDecodeError):
                assert json.loads(call.arguments) == arguments
                assert "12" in text[: end - 1]


@every_format
def test_random_markup_parses_the_same_however_it_is_split(fmt):
    """Shuffled fragments of real markers neither crash the parser nor depend on the split."""
    rng = random.Random(fmt.name)
    call = format_calls(fmt, [("weather", {"city": "Oslo", "near": {"a": [1]}})])
    for _ in range(60):
        style = rng.choice([None, *THINKING_STYLES])
        fragments = [call, call, "\n", " ", "text", "END", *'<>{}[]"\\,:', fmt.separator or ""]
        fragments += [call[rng.randrange(len(call)) :], call[: rng.randrange(len(call))]] * 3
        fragments += (
            [style.opener, style.closer, style.next_message, *style.answer_tags] * 2
            if style
            else []
        )
        text = "".join(rng.choices(fragments, k=rng.randint(1, 8)))
        truncated = rng.random() < 0.5
        results = []
        for pieces in [[text], list(text), split_randomly(text, rng)]:
            parser = parser_for(fmt, style, ["END", "\n\n "])
            message = fold(events_of(parser, pieces, truncated)).message
            results.append((message.thinking, message.text, calls_of(message), parser.stop))
        assert results[0] == results[1] == results[2], text


def test_a_call_in_a_truncated_thinking_block_is_not_made():
    message = parse(template(QWEN), f"<think>Maybe {CALL}", ask(tools=TOOLS), truncated=True)
    assert not message.calls and message.thinking == f"Maybe {CALL}"


def coder_argument(schema, value, rng=None):
    """The JSON of the arguments, when Qwen3-Coder writes this value for `v`."""
    reply = f"<tool_call>\n<function=f>\n<parameter=v>\n{value}\n</parameter>\n</function>\n"
    pieces = split_randomly(reply, rng) if rng else reply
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
def test_a_value_stays_a_string_wherever_the_schema_declares_it(schema):
    assert coder_argument(schema, "3.10") == '{"v": "3.10"}'


def test_a_number_keeps_its_digits():
    schema = {"properties": {"v": {"type": "number"}}}
    assert coder_argument(schema, "12345678901234567.89") == '{"v": 12345678901234567.89}'
