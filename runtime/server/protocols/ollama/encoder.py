"""Encodes Ollama's replies and errors, as NDJSON."""

import time
from collections.abc import Callable
from datetime import UTC, datetime

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.server.http.answer import Encoder
from fireside.runtime.server.http.body import Json
from fireside.runtime.server.http.stream import NDJSON, ndjson_line
from fireside.runtime.server.protocols.common import (
    arguments_object,
    logprob_entry,
    reply_warnings,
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

# Makes the fields in which a route sends a message, or a delta of one.
MessageFields = Callable[[Message], Json]


def error_body(error: FiresideError) -> Json:
    return {"error": str(error)}


def chat_fields(message: Message) -> Json:
    fields: Json = {"role": "assistant", "content": message.text}
    if message.thinking:
        fields["thinking"] = message.thinking
    if message.calls:
        fields["tool_calls"] = [_call(index, call) for index, call in enumerate(message.calls)]
    return {"message": fields}


def _call(index: int, call: Call) -> Json:
    function = {"index": index, "name": call.name, "arguments": arguments_object(call.arguments)}
    return {"id": call.id, "function": function}


def generate_fields(message: Message) -> Json:
    return {"response": message.text} | ({"thinking": message.thinking} if message.thinking else {})


class OllamaEncoder(Encoder):
    framing = NDJSON

    def __init__(self, model: str, message_fields: MessageFields) -> None:
        self._model = model
        self._message_fields = message_fields
        self._started = time.perf_counter()
        # Ollama sends each call in one piece, so their events are buffered until the end.
        self._call_events: list[Event] = []

    def event(self, choice: int, event: Event) -> bytes:
        match event:
            case Text() | Thinking() | Logprob():
                return ndjson_line(self._body([event]))
            case Done():
                calls = ndjson_line(self._body(self._call_events)) if self._call_events else b""
                return calls + ndjson_line(self._body([event]))
            case CallStarted() | CallArguments():
                self._call_events.append(event)
        return b""

    def failure(self, error: FiresideError) -> bytes:
        return ndjson_line(error_body(error))

    def encode_whole(self, choices: list[list[Event]]) -> Json:
        return self._body(choices[0])

    def _body(self, events: list[Event]) -> Json:
        reply = fold(events)
        body: Json = {"model": self._model, "created_at": datetime.now(UTC)}
        body |= self._message_fields(reply.message)
        body["done"] = reply.done is not None
        if reply.logprobs:
            body["logprobs"] = [logprob_entry(event) for event in reply.logprobs]
        return body | self._totals(reply.done) if reply.done else body

    def _totals(self, done: Done) -> Json:
        usage, total = done.usage, time.perf_counter() - self._started
        load_seconds = max(0, total - usage.prompt_seconds - usage.completion_seconds)
        return {
            "done_reason": "length" if done.finish == "length" else "stop",
            "total_duration": nanoseconds(total),
            "load_duration": nanoseconds(load_seconds),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(usage.prompt_seconds),
            "eval_count": usage.completion_tokens,
            "eval_duration": nanoseconds(usage.completion_seconds),
            **thinking_cut(done),
            **reply_warnings(done),
        }


def nanoseconds(seconds: float) -> int:
    """Convert to nanoseconds, at least 1, since clients divide by durations."""
    return max(1, round(seconds * 1e9))
