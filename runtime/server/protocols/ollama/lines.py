"""Ollama's replies and errors: JSON objects, one to a line."""

import time
from collections.abc import Callable
from datetime import UTC, datetime

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.server.http.answer import Encoder
from fireside.runtime.server.http.body import Json
from fireside.runtime.server.http.stream import LINES, line
from fireside.runtime.server.protocols.common import (
    arguments_object,
    logprob_entry,
    warnings_of,
)
from fireside.runtime.server.protocols.thinking import thinking_cut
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
from fireside.templates.reply import fold

# How a route spells a message, or a piece of one.
Spelling = Callable[[Message], Json]


def error_body(error: FiresideError) -> Json:
    return {"error": str(error)}


def chat_shape(message: Message) -> Json:
    fields: Json = {"role": "assistant", "content": message.text}
    if message.thinking:
        fields["thinking"] = message.thinking
    if message.calls:
        fields["tool_calls"] = [_call(index, call) for index, call in enumerate(message.calls)]
    return {"message": fields}


def _call(index: int, call: Call) -> Json:
    function = {"index": index, "name": call.name, "arguments": arguments_object(call.arguments)}
    return {"id": call.id, "function": function}


def generate_shape(message: Message) -> Json:
    return {"response": message.text} | ({"thinking": message.thinking} if message.thinking else {})


class LinesEncoder(Encoder):
    framing = LINES

    def __init__(self, model: str, shape: Spelling) -> None:
        self._model = model
        self._shape = shape
        self._started = time.monotonic()
        # Ollama sends a call in one piece, so calls wait here for the end.
        self._held: list[Event] = []

    def event(self, choice: int, event: Event) -> bytes:
        match event:
            case Text() | Thinking() | Logprob():
                return line(self._body([event]))
            case Done():
                calls = line(self._body(self._held)) if self._held else b""
                return calls + line(self._body([event]))
            case CallStarted() | CallArguments():
                self._held.append(event)
        return b""

    def failure(self, error: FiresideError) -> bytes:
        return line(error_body(error))

    def whole(self, choices: list[list[Event]]) -> Json:
        return self._body(choices[0])

    def _body(self, events: list[Event]) -> Json:
        reply = fold(events)
        body: Json = {"model": self._model, "created_at": datetime.now(UTC)}
        body |= self._shape(reply.message)
        body["done"] = reply.done is not None
        if reply.logprobs:
            body["logprobs"] = [logprob_entry(event) for event in reply.logprobs]
        return body | self._totals(reply.done) if reply.done else body

    def _totals(self, done: Done) -> Json:
        usage, total = done.usage, time.monotonic() - self._started
        waited = max(0, total - usage.prompt_seconds - usage.completion_seconds)
        return {
            "done_reason": "length" if done.finish == "length" else "stop",
            "total_duration": nanoseconds(total),
            "load_duration": nanoseconds(waited),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(usage.prompt_seconds),
            "eval_count": usage.completion_tokens,
            "eval_duration": nanoseconds(usage.completion_seconds),
            **thinking_cut(done),
            **warnings_of(done),
        }


def nanoseconds(seconds: float) -> int:
    """At least 1, since clients divide by durations."""
    return max(1, round(seconds * 1e9))
