"""The one stream of events that every protocol and the terminal encode a reply from."""

from typing import Literal

from msgspec import Struct

Finish = Literal["stop", "length", "tool_calls"]
# Why fireside closed a thought that the model would have gone on with.
ThinkingCut = Literal[
    "budget", "time", "effort", "confident", "loop", "max_tokens", "context", "user"
]


class Thinking(Struct, frozen=True, tag=True):
    text: str


class Text(Struct, frozen=True, tag=True):
    text: str


class CallStarted(Struct, frozen=True, tag=True):
    index: int
    id: str
    name: str


class CallArguments(Struct, frozen=True, tag=True):
    """The next fragment of a call's JSON arguments."""

    index: int
    text: str


class Logprob(Struct, frozen=True, tag=True):
    """A generated token's log probability, with the likeliest tokens at its place."""

    token: bytes
    logprob: float
    top: list[tuple[bytes, float]] = []


class Progress(Struct, frozen=True, tag=True):
    """How far a wait has come, from 0 to 1."""

    stage: Literal["load", "prompt"]
    fraction: float


class Notice(Struct, frozen=True, tag=True):
    """Something that the user should be told, beside the reply."""

    text: str
    warning: bool = False


class Usage(Struct, frozen=True):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    thinking_tokens: int = 0
    prompt_seconds: float = 0.0
    completion_seconds: float = 0.0

    @property
    def prompt_speed(self) -> float:
        """Tokens read in a second, not counting cached ones."""
        return _rate(self.prompt_tokens - self.cached_tokens, self.prompt_seconds)

    @property
    def completion_speed(self) -> float:
        """Tokens written in a second. The first comes with the prompt, so it does not count."""
        return _rate(self.completion_tokens - 1, self.completion_seconds)


class Done(Struct, frozen=True, tag=True):
    """The last event of a reply. `stop` is the stop string that ended it, if one did."""

    finish: Finish
    usage: Usage
    stop: str | None = None
    # Whether the prompt was cut to fit, which only a request to fill a gap can allow.
    truncated: bool = False
    thinking_cut: ThinkingCut | None = None
    # That of the answer among a request's choices.
    probability: float | None = None
    # What the request asked for, or held, and the reply was made without.
    warnings: tuple[str, ...] = ()
    # How a finished answer breaks the schema that was asked for, if it does.
    schema_violation: str | None = None


Event = Thinking | Text | CallStarted | CallArguments | Logprob | Progress | Notice | Done


def _rate(tokens: int, seconds: float) -> float:
    return tokens / seconds if tokens > 0 and seconds > 0 else 0.0
