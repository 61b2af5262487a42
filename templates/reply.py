"""A whole reply, as the fold of its events."""

from collections.abc import Iterable

from msgspec import Struct

from fireside.templates.conversation import Call, Message
from fireside.templates.events import (
    CallArguments,
    CallStarted,
    Done,
    Event,
    Logprob,
    Text,
    Thinking,
)


class Reply(Struct):
    message: Message
    logprobs: list[Logprob]
    # None if the stream ended early.
    done: Done | None


def fold(events: Iterable[Event]) -> Reply:
    """Accumulate a stream of events into one reply."""
    thinking: list[str] = []
    text: list[str] = []
    calls: list[tuple[CallStarted, list[str]]] = []
    logprobs: list[Logprob] = []
    done = None
    for event in events:
        match event:
            case Thinking():
                thinking.append(event.text)
            case Text():
                text.append(event.text)
            case CallStarted():
                calls.append((event, []))
            case CallArguments():
                calls[event.index][1].append(event.text)
            case Logprob():
                logprobs.append(event)
            case Done():
                done = event
    message = Message(
        "assistant",
        ["".join(text)] if text else [],
        "".join(thinking),
        [Call(call.id, call.name, "".join(arguments)) for call, arguments in calls],
    )
    return Reply(message, logprobs, done)
