"""A generation job, and the reports that an engine sends while it runs one."""

import time
from typing import Literal

from msgspec import Struct, field

from fireside.runtime.core.callers import OWNER, Caller
from fireside.runtime.core.requests import Infill
from fireside.runtime.core.settings import Sampling
from fireside.templates.events import Logprob, Notice, ThinkingCut
from fireside.templates.prompt import Grammar, Part, ThinkingConfig


class Job(Struct, frozen=True, tag=True):
    id: int
    # The prompt, as parts to tokenize or else as tokens, unless there is an `infill`.
    parts: list[Part] = []
    tokens: list[int] = []
    sampling: Sampling = Sampling()
    max_tokens: int | None = None
    # The caller's own limit on prompt and reply together, if it is below the engine's context.
    ctx: int | None = None
    # Stop tokens, in addition to the vocabulary's.
    stop_tokens: list[int] = []
    thought: ThinkingConfig | None = None
    think_budget: int | None = None
    think_seconds: float | None = None
    grammar: Grammar | None = None
    logit_bias: dict[int, float] = {}
    # How many top alternatives to report with each token's logprob, or None for no logprobs.
    logprobs: int | None = None
    # The name of a LoRA adapter, or empty for none.
    adapter: str = ""
    caller: Caller = OWNER
    disk_cache: bool = True
    chat_id: str = ""
    # A job's tokens are not written to a disk cache that has been cleared since this time.
    requested_at: float = field(default_factory=time.time)
    infill: Infill | None = None
    # Cache the prompt up to its last token, at the lowest priority, and generate nothing. The job
    # may finish before that, and what it caches stays off the disk until another job uses it.
    prefill_only: bool = False


class Accepted(Struct, tag=True):
    """The job is valid, and queued."""

    id: int
    prompt_tokens: int
    notices: tuple[Notice, ...] = ()
    # Whether a part of the prompt was left out, as its `Infill` allowed.
    truncated: bool = False


class Started(Struct, tag=True):
    """The job has been admitted to a slot."""

    id: int
    cached_tokens: int


class PrefillProgress(Struct, tag=True):
    """How much of a long prompt has been prefilled."""

    id: int
    fraction: float


class Piece(Struct, tag=True):
    """One generated token. Its bytes may end inside a character."""

    id: int
    data: bytes
    special: bool
    logprob: Logprob | None = None


class ThoughtCut(Struct, tag=True):
    """The engine has cut the thought short."""

    id: int
    reason: ThinkingCut


class Finished(Struct, tag=True):
    id: int
    reason: Literal["stop", "length"]
    # How many tokens were generated.
    tokens: int
    # The answer's probability among the job's choices, if it has any.
    probability: float | None = None
