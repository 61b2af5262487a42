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
from llguidance.llamacpp import lltokenizer_from_vocab
from msgspec.structs import replace

from fireside.templates.conversation import Tool
from fireside.templates.parsing.calls import write_calls
from fireside.templates.prompt import Grammar, Specials
from fireside.templates.rendering.template import ChatTemplate
from tests.support.scripted import CHATML, scripted_model
from tests.support.sources import real_template, real_vocabulary
from tests.templates.helpers import CLOCK, GEMMA, WEATHER, ask, parse, template
from tests.templates.test_real import NAMES

# llguidance calls a deprecated binding once for each token.
pytestmark = pytest.mark.filterwarnings("ignore:llama_token_get_attr")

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
# One template for each pair of a call form and a thought style.
FAMILIES = {(t.habits.form.name, t.style and t.style.name): n for n in NAMES if (t := template(n))}


class Speaker:
    """A template with a vocabulary, standing in for a model."""

    def __init__(self, source, vocabulary):
        self.tokenizer = lltokenizer_from_vocab(vocabulary, slices=[])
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
            source, Specials("", "", frozenset(self.special.values()), controls)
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

    def babble(self, conversation, chance):
        """The message of a model that picks any allowed ASCII or special token."""
        matcher, pieces = self.matcher(conversation), []
        while not matcher.is_accepting():
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            assert not matcher.is_error(), matcher.get_error()
            token = chance.choice(allowed)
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
def speaking(source, path):
    options = llama_cpp.llama_model_default_params()
    options.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(bytes(path), options)
    yield Speaker(source, llama_cpp.llama_model_get_vocab(model))
    llama_cpp.llama_model_free(model)


@pytest.fixture(scope="module", params=[*FAMILIES.values(), "bytes", "gemma-4"])
def speaker(request, tmp_path_factory):
    name, path = request.param, tmp_path_factory.mktemp("vocabulary") / "model.gguf"
    source = CHATML if name == "bytes" else real_template(GEMMA if name == "gemma-4" else name)
    if name == "gemma-4":
        path = real_vocabulary(name)
    else:
        scripted_model(path, ["a"], source)
    with speaking(source, path) as speaker:
        yield speaker


def written(speaker, name, **arguments):
    return write_calls(speaker.chat.habits.form, [(name, arguments)])


def test_any_choice_of_tokens_makes_a_valid_call(speaker):
    chance = random.Random(7)
    conversation = ask(tools=[WEATHER, BOOK], tool_choice="required", tool_name="book", think=False)
    for _ in range(4):
        message = speaker.babble(conversation, chance)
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


def test_required_takes_the_models_own_spelling_of_any_tool(speaker):
    conversation = ask(tools=[WEATHER, CLOCK], tool_choice="required")
    form = speaker.chat.habits.form
    assert speaker.accepts(conversation, written(speaker, "weather", city="a <b>\nc", days=2))
    assert speaker.accepts(conversation, written(speaker, "clock"))
    assert not speaker.accepts(conversation, written(speaker, "weather", days=2))
    assert not speaker.accepts(conversation, written(speaker, "other"))
    assert not speaker.accepts(conversation, "Hello")
    two = write_calls(form, [("clock", {})] * 2)
    several = form.between is not None and speaker.chat.native_tools
    assert speaker.accepts(conversation, two) == several
    assert not speaker.accepts(replace(conversation, parallel_calls=False), two)


def test_strict_binds_one_tool_and_leaves_the_rest_free(speaker):
    conversation = ask(tools=[WEATHER, BOOK])
    form, style = speaker.chat.habits.form, speaker.chat.style
    answer = form.preface + (style.answer if style else "") + "No {call} <is> needed."
    assert speaker.accepts(conversation, answer)
    assert speaker.accepts(conversation, written(speaker, "book", code="a/1", nights=2, view="sea"))
    assert speaker.accepts(conversation, written(speaker, "weather", colour="red"))
    assert not speaker.accepts(
        conversation, written(speaker, "book", code="a/1", nights=12, view=None)
    )
    if not form.anchored:
        assert speaker.accepts(
            conversation, "So.\n" + written(speaker, "book", code="a/1", nights=2, view="sea")
        )
        assert not speaker.accepts(
            conversation, "So.\n" + written(speaker, "book", nights=2, view=None)
        )


def test_a_schema_for_the_answer_leaves_room_for_calls(speaker):
    conversation = ask(tools=[WEATHER])
    schema = Grammar("schema", '{"properties": {"name": {"type": "string"}}, "type": "object"}')
    form, style = speaker.chat.habits.form, speaker.chat.style
    start = form.preface + (style.answer if style else "")
    assert speaker.accepts(conversation, written(speaker, "weather", city="Oslo"), schema)
    assert speaker.accepts(conversation, start + '{"name": "Bob"}', schema)
    assert not speaker.accepts(conversation, start + '{"name": 7}', schema)


def test_calls_are_free_by_default():
    assert template(GEMMA).render(ask(tools=[WEATHER])).grammar is None
