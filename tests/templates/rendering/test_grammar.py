"""Grammars for calls, run by llguidance on vocabularies that llama.cpp has loaded."""

import codecs
import json
import random
import re
from contextlib import contextmanager

import llama_cpp
import numpy as np
import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from fireside.runtime.llama.vocabulary import llguidance_tokenizer
from fireside.templates.conversation import Tool
from fireside.templates.parsing.calls import format_calls
from fireside.templates.prompt import Grammar, SpecialTokens
from fireside.templates.rendering.template import ChatTemplate
from tests.support.scripted import CHATML, scripted_model
from tests.support.sources import real_template, real_vocabulary
from tests.templates.helpers import CLOCK, GEMMA, WEATHER, ask, parse, template
from tests.templates.test_real_templates import NAMES

SPECIAL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
BOOK = Tool(
    "book",
    "Book a room",
    {
        "type": "object",
        "properties": {
            "bed": {"$ref": "#/$defs/Bed"},
            "code": {"type": "string", "pattern": "^[a-c]/[0-9]$"},
            "guests": {"type": "array", "items": {"$ref": "#/$defs/Bed"}, "maxItems": 2},
            "nights": {"type": "integer", "minimum": 1, "maximum": 9},
            "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
            "view": {"type": ["string", "null"], "enum": ["sea", None]},
        },
        "required": ["code", "nights", "view"],
        "$defs": {"Bed": {"enum": ["single", "double"]}},
    },
    strict=True,
)
# One template for each pair of a tool call format and a thinking style.
FAMILIES = {
    (t.caps.call_format.name, t.style and t.style.name): n for n in NAMES if (t := template(n))
}


class FakeModel:
    """A template with a vocabulary, standing in for a model."""

    def __init__(self, source, vocabulary):
        eos = llama_cpp.llama_vocab_eos(vocabulary)
        self.tokenizer = llguidance_tokenizer(vocabulary, [eos], slices=[])
        self.vocabulary = vocabulary
        attrs = [
            llama_cpp.llama_vocab_get_attr(vocabulary, id)
            for id in range(self.tokenizer.vocab_size)
        ]
        self.special = {
            id: llama_cpp.llama_vocab_get_text(vocabulary, id).decode()
            for id, attr in enumerate(attrs)
            if attr & SPECIAL
        }
        controls = {
            text: id
            for id, text in self.special.items()
            if attrs[id] & llama_cpp.LLAMA_TOKEN_ATTR_CONTROL
        }
        self.chat = ChatTemplate(
            source, SpecialTokens("", "", frozenset(self.special.values()), controls)
        )

    def matcher(self, conversation, answer=None):
        source = self.chat.render(conversation, answer).grammar.source
        assert LLMatcher.validate_grammar(source, self.tokenizer) == "", source
        return LLMatcher(self.tokenizer, source, log_level=0)

    def accepts(self, conversation, text, answer=None):
        data, matcher = text.encode(), self.matcher(conversation, answer)
        tokens = (llama_cpp.llama_token * len(data))()
        count = llama_cpp.llama_tokenize(
            self.vocabulary, data, len(data), tokens, len(data), False, True
        )
        return matcher.consume_tokens(tokens[:count]) and matcher.is_accepting()

    def sample_reply(self, conversation, rng):
        """The message of a model that picks any allowed ASCII or special token."""
        matcher, pieces = self.matcher(conversation), []
        while not matcher.is_accepting():
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            assert not matcher.is_error(), matcher.get_error()
            token = rng.choice(allowed)
            data = self.tokenizer.decode_bytes([token])
            if data.isascii() or token in self.special or len(allowed) < 4:
                matcher.consume_token(token)
                pieces.append(
                    (
                        self.special[token].encode() if token in self.special else data,
                        token in self.special,
                    )
                )
        decoder = codecs.getincrementaldecoder("utf-8")()
        return parse(
            self.chat, [(decoder.decode(data), flag) for data, flag in pieces], conversation
        )


@contextmanager
def fake_model(source, path):
    options = llama_cpp.llama_model_default_params()
    options.vocab_only = True
    native = llama_cpp.llama_model_load_from_file(bytes(path), options)
    yield FakeModel(source, llama_cpp.llama_model_get_vocab(native))
    llama_cpp.llama_model_free(native)


@pytest.fixture(scope="module", params=[*FAMILIES.values(), "bytes", "gemma-4"])
def model(request, tmp_path_factory):
    name, path = request.param, tmp_path_factory.mktemp("vocabulary") / "model.gguf"
    source = CHATML if name == "bytes" else real_template(GEMMA if name == "gemma-4" else name)
    if name == "gemma-4":
        path = real_vocabulary(name)
    else:
        scripted_model(path, ["a"], source)
    with fake_model(source, path) as model:
        yield model


def call_text(model, name, **arguments):
    return format_calls(model.chat.caps.call_format, [(name, arguments)])


def test_any_choice_of_tokens_makes_a_valid_call(model):
    rng = random.Random(7)
    conversation = ask(tools=[WEATHER, BOOK], tool_choice="required", tool_name="book", think=False)
    for _ in range(4):
        message = model.sample_reply(conversation, rng)
        [call] = message.calls
        arguments = json.loads(call.arguments)
        assert (call.name, message.text) == ("book", "")
        assert set(arguments) <= set(BOOK.parameters["properties"])
        assert re.fullmatch("[a-c]/[0-9]", arguments["code"])
        assert arguments["nights"] in range(1, 10)
        assert {arguments.get("bed", "single"), *arguments.get("guests", [])} <= {
            "single",
            "double",
        }
        assert arguments["view"] in ("sea", None)
        assert len(arguments.get("note") or "") <= 3


def test_required_accepts_a_native_call_of_any_tool(model):
    conversation = ask(tools=[WEATHER, CLOCK], tool_choice="required")
    fmt = model.chat.caps.call_format
    assert model.accepts(conversation, call_text(model, "weather", city="a <b>\nc", days=2))
    assert model.accepts(conversation, call_text(model, "clock"))
    assert not model.accepts(conversation, call_text(model, "weather", days=2))
    assert not model.accepts(conversation, call_text(model, "other"))
    assert not model.accepts(conversation, "Hello")
    two = format_calls(fmt, [("clock", {})] * 2)
    several = fmt.separator is not None and model.chat.native_tools
    assert model.accepts(conversation, two) == several
    assert not model.accepts(replace(conversation, parallel_calls=False), two)


def test_strict_constrains_only_that_tools_arguments(model):
    conversation = ask(tools=[WEATHER, BOOK])
    fmt, style = model.chat.caps.call_format, model.chat.style
    answer = fmt.answer_prefix + (style.answer_opener if style else "") + "No {call} <is> needed."
    assert model.accepts(conversation, answer)
    assert model.accepts(conversation, call_text(model, "book", code="a/1", nights=2, view="sea"))
    assert model.accepts(conversation, call_text(model, "weather", colour="red"))
    assert not model.accepts(
        conversation, call_text(model, "book", code="a/1", nights=12, view=None)
    )
    if not fmt.anchored:
        assert model.accepts(
            conversation, "So.\n" + call_text(model, "book", code="a/1", nights=2, view="sea")
        )
        assert not model.accepts(
            conversation, "So.\n" + call_text(model, "book", nights=2, view=None)
        )


def test_a_schema_for_the_answer_still_accepts_calls(model):
    conversation = ask(tools=[WEATHER])
    schema = Grammar("schema", '{"properties": {"name": {"type": "string"}}, "type": "object"}')
    fmt, style = model.chat.caps.call_format, model.chat.style
    start = fmt.answer_prefix + (style.answer_opener if style else "")
    assert model.accepts(conversation, call_text(model, "weather", city="Oslo"), schema)
    assert model.accepts(conversation, start + '{"name": "Bob"}', schema)
    assert not model.accepts(conversation, start + '{"name": 7}', schema)


def test_calls_are_unconstrained_by_default():
    assert template(GEMMA).render(ask(tools=[WEATHER])).grammar is None
