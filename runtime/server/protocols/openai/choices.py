"""What OpenAI's chat and text completions share: options, choices, chunks and usage."""

import time
from abc import abstractmethod
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from fireside.runtime.core.errors import FiresideError, InvalidRequest
from fireside.runtime.core.requests import ChatRequest, Target
from fireside.runtime.server.http.answer import Encoder
from fireside.runtime.server.http.body import Json
from fireside.runtime.server.http.stream import encode, sse_data
from fireside.runtime.server.protocols.common import (
    ANY_OBJECT,
    Name,
    Stop,
    Stops,
    new_id,
    reply_warnings,
    schema_grammar,
    stop_strings,
    token_limit,
)
from fireside.runtime.server.protocols.openai.errors import error_body
from fireside.runtime.server.protocols.thinking import thinking_cut
from fireside.templates.conversation import Message
from fireside.templates.events import Done, Event, Logprob, Usage
from fireside.templates.prompt import Grammar
from fireside.templates.reply import fold

MAX_CHOICES = 128


class JsonSchemaFormat(Struct):
    schema: Json | None = None
    strict: bool | None = None
    description: str | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None
    # The Responses API and llama-server put these here.
    schema: Json | None = None
    strict: bool | None = None
    description: str | None = None

    def grammar(self) -> Grammar | None:
        spec = self.json_schema or self
        if spec.schema is not None:
            # The model is shown the schema, so the format's own description goes into it.
            texts = filter(None, [spec.description, spec.schema.get("description")])
            description = {"description": "\n".join(map(str, texts))} if spec.description else {}
            return schema_grammar(spec.schema | description, bool(spec.strict or self.strict))
        if self.type == "json_schema":
            raise InvalidRequest("the format is json_schema, but it has no `schema`")
        return ANY_OBJECT if self.type == "json_object" else None


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChoicesBody(Struct, kw_only=True):
    model: Name = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    # llama-server's name for `max_tokens`.
    n_predict: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = -1
    stop: Stop | Stops = []
    response_format: ResponseFormat | None = None
    json_schema: Json | None = None
    grammar: str = ""

    def request(self) -> ChatRequest:
        """The request that these fields describe, with no input yet."""
        field = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        limit = token_limit(getattr(self, field), field)
        return ChatRequest(
            Target(self.model),
            [],
            # An `n_predict` of 0 only fills the cache.
            max_tokens=limit if self.n_predict == -1 else self.n_predict,
            stop=stop_strings(self.stop),
            grammar=self._grammar(),
        )

    def choices(self, chat: ChatRequest) -> list[ChatRequest]:
        """`n` requests for one prompt. Each has its own seed, or they would all be the same."""
        seed = chat.sampling.seed
        seeds = [None if seed is None else seed ^ index for index in range(self.n)]
        return [
            structs.replace(chat, sampling=structs.replace(chat.sampling, seed=seed))
            for seed in seeds
        ]

    def _grammar(self) -> Grammar | None:
        grammars = [
            self.response_format.grammar() if self.response_format else None,
            None if self.json_schema is None else schema_grammar(self.json_schema),
            Grammar("grammar", self.grammar) if self.grammar else None,
        ]
        present = [grammar for grammar in grammars if grammar]
        if len(present) > 1:
            raise InvalidRequest("give only one of `response_format`, `json_schema` and `grammar`")
        return present[0] if present else None


class ChoicesEncoder(Encoder):
    """Encodes a reply that is a list of choices. Subclasses supply each choice's fields."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: ChoicesBody, model: str) -> None:
        self.body = body
        self._envelope = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model}
        # Every chunk begins with the same bytes, so they are encoded once.
        head = encode(self._envelope | {"object": self.chunk_object})
        self._chunk_prefix = b'data: %b,"choices":[' % head[:-1]
        self._usages: dict[int, Usage] = {}
        # Each choice's log probabilities, held until the chunk that has their tokens' text.
        self._pending_logprobs: dict[int, list[Logprob]] = {}

    @abstractmethod
    def delta_fields(self, choice: int, event: Event) -> Json | None:
        """A choice's fields in the chunk for this event, or None to send no chunk."""

    @abstractmethod
    def message_fields(self, message: Message) -> Json:
        """A choice's content in a reply that is not streamed."""

    @abstractmethod
    def _logprobs(self, choice: int, events: list[Logprob]) -> Json:
        """The value of a choice's `logprobs` field."""

    def chunk(self, choice: int, delta_fields: Json) -> bytes:
        return b"%b%b]}\n\n" % (self._chunk_prefix, encode(_choice(choice, delta_fields, None)))

    def event(self, choice: int, event: Event) -> bytes:
        if isinstance(event, Logprob):
            self._pending_logprobs.setdefault(choice, []).append(event)
            return b""
        delta_fields = self.delta_fields(choice, event)
        if delta_fields is None:
            return b""
        if logprobs := self._pending_logprobs.pop(choice, None):
            delta_fields["logprobs"] = self._logprobs(choice, logprobs)
        if not isinstance(event, Done):
            return self.chunk(choice, delta_fields)
        self._usages[choice] = event.usage
        last = encode(_choice(choice, delta_fields, event))
        rest = encode({"timings": timings(event.usage)} | reply_warnings(event))
        return b"%b%b],%b\n\n" % (self._chunk_prefix, last, rest.removeprefix(b"{"))

    def end(self) -> bytes:
        options = self.body.stream_options
        if options and options.include_usage:
            usage = encode(self._usage())
            return b'%b],"usage":%b}\n\ndata: [DONE]\n\n' % (self._chunk_prefix, usage)
        return b"data: [DONE]\n\n"

    def failure(self, error: FiresideError) -> bytes:
        return sse_data(error_body(error))

    def encode_whole(self, choices: list[list[Event]]) -> Json:
        entries, done_events = [], []
        for index, reply in enumerate(map(fold, choices)):
            assert reply.done
            self._usages[index] = reply.done.usage
            done_events.append(reply.done)
            fields = self.message_fields(reply.message)
            if reply.logprobs:
                fields["logprobs"] = self._logprobs(index, reply.logprobs)
            entries.append(_choice(index, fields, reply.done))
        return self._envelope | {
            "object": self.whole_object,
            "choices": entries,
            "usage": self._usage(),
            "timings": timings(self._usages[0]),
            **reply_warnings(*done_events),
        }

    def _usage(self) -> Json:
        # A prompt counts once, however many choices it has.
        prompts = [usage for index, usage in self._usages.items() if index % self.body.n == 0]
        prompt = sum(usage.prompt_tokens for usage in prompts)
        completion = sum(usage.completion_tokens for usage in self._usages.values())
        thinking = sum(usage.thinking_tokens for usage in self._usages.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
            "completion_tokens_details": {"reasoning_tokens": thinking},
        }


def _choice(index: int, fields: Json, done: Done | None) -> Json:
    choice = {"index": index, "logprobs": None, **fields, "finish_reason": None}
    if done:
        choice |= {"finish_reason": done.finish} | thinking_cut(done)
    return choice


def timings(usage: Usage) -> Json:
    """The timings under llama-server's names, which some clients display."""
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": usage.prompt_tokens - usage.cached_tokens,
        "prompt_ms": round(usage.prompt_seconds * 1000, 2),
        "prompt_per_second": round(usage.prompt_speed, 2),
        "predicted_n": usage.completion_tokens,
        "predicted_ms": round(usage.completion_seconds * 1000, 2),
        "predicted_per_second": round(usage.completion_speed, 2),
    }
