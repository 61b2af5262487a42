"""The one stream of events that every protocol and the terminal encode a reply from."""

from typing import Literal

from msgspec import Struct

Finish = Literal["stop", "length", "tool_calls"]
# Why fireside closed a thinking block before the model did.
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
    """A generated token's log probability, with the top alternatives at its position."""

    token: bytes
    logprob: float
    top: list[tuple[bytes, float]] = []


class Progress(Struct, frozen=True, tag=True):
    """The progress of loading the model or of prefill, from 0 to 1."""

    stage: Literal["load", "prompt"]
    fraction: float


class Notice(Struct, frozen=True, tag=True):
    """A message for the user that is not part of the reply."""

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
        """Prefill speed in tokens per second, not counting cached tokens."""
        return _rate(self.prompt_tokens - self.cached_tokens, self.prompt_seconds)

    @property
    def completion_speed(self) -> float:
        """Decode speed in tokens per second, less the first token, which prefill produces."""
        return _rate(self.completion_tokens - 1, self.completion_seconds)


class Done(Struct, frozen=True, tag=True):
    """The last event of a reply. `stop` is the stop string that ended it, if one did."""

    finish: Finish
    usage: Usage
    stop: str | None = None
    # Whether the prompt was truncated to fit, which only an infill request can allow.
    truncated: bool = False
    thinking_cut: ThinkingCut | None = None
    # The probability of the chosen answer, if the request gave a list of choices.
    probability: float | None = None
    # The parts of the request that were ignored or could not be honoured.
    warnings: tuple[str, ...] = ()
    # How the finished answer violates the request's schema, if it does.
    schema_violation: str | None = None


Event = Thinking | Text | CallStarted | CallArguments | Logprob | Progress | Notice | Done


def _rate(tokens: int, seconds: float) -> float:
    return tokens / seconds if tokens > 0 and seconds > 0 else 0.0
