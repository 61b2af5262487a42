"""The work that an engine is given, and what it reports while it generates."""

from typing import Literal

from msgspec import Struct

from fireside.runtime.settings import Sampling
from fireside.templates.events import Logprob
from fireside.templates.prompt import Grammar, Part, Thought


class Job(Struct, tag=True):
    id: int
    # The prompt, as parts to tokenise or else as tokens.
    parts: list[Part] = []
    tokens: list[int] = []
    sampling: Sampling = Sampling()
    max_tokens: int | None = None
    thought: Thought | None = None
    think_budget: int | None = None
    grammar: Grammar | None = None
    logit_bias: dict[int, float] = {}
    logprobs: int | None = None
    adapter: str = ""
    disk_cache: bool = True
    chat_id: str = ""


class Accepted(Struct, tag=True):
    """The job is valid, and queued."""

    id: int
    prompt_tokens: int


class Started(Struct, tag=True):
    id: int
    cached_tokens: int


class Reading(Struct, tag=True):
    """How much of a long prompt has been read."""

    id: int
    fraction: float


class Piece(Struct, tag=True):
    """One generated token. Its bytes may end inside a character."""

    id: int
    data: bytes
    special: bool
    logprob: Logprob | None = None


class Finished(Struct, tag=True):
    id: int
    reason: Literal["stop", "length"]
    tokens: int
