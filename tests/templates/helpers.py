"""Real templates with the special tokens that their vocabularies would have."""

import re
from functools import cache

from fireside.templates.conversation import Conversation, Message, Tool
from fireside.templates.prompt import PromptImage, SpecialTokens
from fireside.templates.rendering.template import ChatTemplate
from fireside.templates.reply import fold
from tests.support.scripted import BOS, CONTROL, EOS, USER_DEFINED
from tests.support.sources import real_template

QWEN = "Qwen-Qwen3-0.6B"
CODER = "Qwen3-Coder"
R1 = "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"
GPT_OSS = "openai-gpt-oss-120b"
GEMMA = "google-gemma-4-31B-it"
NEMO = "mistralai-Mistral-Nemo-Instruct-2407"
LLAMA = "meta-llama-Llama-3.1-8B-Instruct"

WEATHER = Tool(
    "weather",
    "Get the weather",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where"},
            "zip": {"type": "string", "description": "Postcode"},
            "days": {"type": "integer", "description": "How long"},
            "metric": {"type": "boolean", "description": "Units"},
            "hours": {"type": "array", "items": {"type": "integer"}, "description": "When"},
            "near": {"type": "object", "description": "A place"},
        },
        "required": ["city"],
    },
)
CLOCK = Tool("clock", "Get the time")


def specials_of(source):
    controls = dict.fromkeys([BOS, EOS, *CONTROL.findall(source)])
    tokens = frozenset([*controls, *USER_DEFINED.findall(source)])
    return SpecialTokens(BOS, EOS, tokens, {token: id for id, token in enumerate(controls)})


@cache
def template(name, tokens=True):
    """A real template. Without `tokens`, its markers are ordinary text."""
    source = real_template(name)
    return ChatTemplate(source, specials_of(source) if tokens else SpecialTokens(BOS, EOS))


def say(role, text, **fields):
    return Message(role, [text], **fields)


def ask(text="Add three and four", **fields):
    return Conversation([say("user", text)], **fields)


def text_of(prompt):
    return "".join("<image>" if isinstance(p, PromptImage) else p.text for p in prompt.parts)


def render_text(chat, *messages, **fields):
    return text_of(chat.render(Conversation(list(messages), **fields)))


def tokens_of(text):
    """(text, special) pairs: a token for each marker and for each other character."""
    parts = re.split(f"({CONTROL.pattern}|{USER_DEFINED.pattern})", text)
    return [(p, n % 2 == 1) for n, part in enumerate(parts) for p in ([part] if n % 2 else part)]


def events_of(parser, pieces, truncated=False):
    pieces = [(piece, False) if isinstance(piece, str) else piece for piece in pieces]
    return [event for piece in pieces for event in parser.feed(*piece)] + parser.finish(truncated)


def parse(chat, pieces, conversation=None, stop=(), truncated=False):
    """The message that a reply's pieces make. A text is first cut into tokens."""
    conversation = conversation or ask()
    parser = chat.parser(conversation, chat.render(conversation), list(stop))
    return fold(
        events_of(parser, tokens_of(pieces) if isinstance(pieces, str) else pieces, truncated)
    ).message


def calls_of(message):
    return [(call.name, call.arguments) for call in message.calls]
