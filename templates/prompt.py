"""A rendered prompt, and what a template tells the engine about the reply."""

from typing import Literal

from msgspec import Struct

from fireside.templates.dialects import CallForm, ThoughtStyle

# In characters.
MAX_GRAMMAR = 1 << 20


class Specials(Struct, frozen=True):
    """The texts of a vocabulary's special (control and user-defined) tokens."""

    bos: str = ""
    eos: str = ""
    tokens: frozenset[str] = frozenset()
    controls: dict[str, int] = {}  # The control tokens among them, with their ids.


class Rendered(Struct, frozen=True, tag=True):
    """Text in which special tokens are parsed."""

    text: str


class Verbatim(Struct, frozen=True, tag=True):
    """A special token's text that came from a message, and so must stay text."""

    text: str


class Picture(Struct, frozen=True, tag=True):
    """The bytes of an image file, at its place in the prompt."""

    data: bytes


Part = Rendered | Verbatim | Picture


class Thought(Struct, frozen=True):
    """How this reply's thought is marked, so that the engine can limit it and leave it unbound."""

    style: ThoughtStyle
    # What stands between the closer and the answer. The engine writes it when it closes a thought
    # itself, or when a grammar takes over.
    bridge: str = ""
    # The whitespace that the model leaves before the closer: after a thought, and in place of one.
    before_closer: str = ""
    when_empty: str = ""
    # The prompt has opened the thought already.
    open: bool = False
    # False when thinking is off: a thought that the model starts anyway is closed at once.
    allowed: bool = True
    # The form of the calls that the reply may make. A thought that ends in one is left unclosed.
    calls: CallForm | None = None
    # The effort that the engine must enforce, because the template makes nothing of it.
    effort: str | None = None


class Grammar(Struct, frozen=True):
    """What binds the answer: a JSON schema, a JSON list of choices, GBNF or llguidance's Lark."""

    kind: Literal["schema", "choices", "grammar"]
    source: str
    # A schema's rule that cannot be enforced is then an error. Otherwise it is left out.
    strict: bool = False
    # The start of the answer, where the client has written it. The grammar goes on from there.
    begun: str = ""
    # The likeliest answer is taken, however the thought is sampled.
    greedy: bool = False
    # It binds only calls, and lets any text stand as the answer.
    free_text: bool = False


class Prompt(Struct, frozen=True):
    parts: list[Part]
    thought: Thought | None = None
    # What binds the reply: the answer's grammar, that of the calls, or both in one.
    grammar: Grammar | None = None
    # Tokens that end the reply, beside those that the vocabulary names.
    ends: list[int] = []
