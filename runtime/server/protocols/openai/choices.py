"""What OpenAI's chat and text completions share: options, choices, chunks and usage."""

import time
from abc import abstractmethod
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from fireside.runtime.core.errors import FiresideError, InvalidRequest
from fireside.runtime.core.requests import ChatRequest, Target
from fireside.runtime.server.http.answer import Encoder
from fireside.runtime.server.http.body import Json
from fireside.runtime.server.http.stream import data, encode
from fireside.runtime.server.protocols.common import (
    ANY_OBJECT,
    Name,
    Stop,
    Stops,
    new_id,
    schema_grammar,
    stop_strings,
    token_limit,
    warnings_of,
)
from fireside.runtime.server.protocols.openai.errors import error_body
from fireside.runtime.server.protocols.thinking import thinking_cut
from fireside.templates.events import Done, Event, Logprob, Usage
from fireside.templates.prompt import Grammar
from fireside.templates.reply import Reply, fold

MAX_CHOICES = 128


class Schema(Struct):
    schema: Json | None = None
    strict: bool | None = None
    description: str | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None
    # The Responses API and llama-server put these here.
    schema: Json | None = None
    strict: bool | None = None
    description: str | None = None

    def grammar(self) -> Grammar | None:
        given = self.json_schema or self
        if given.schema is not None:
            # The model is shown the schema, so the format's own description goes into it.
            texts = filter(None, [given.description, given.schema.get("description")])
            about = {"description": "\n".join(map(str, texts))} if given.description else {}
            return schema_grammar(given.schema | about, bool(given.strict or self.strict))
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
    # llama-server's name for them.
    n_predict: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = -1
    stop: Stop | Stops = []
    response_format: ResponseFormat | None = None
    json_schema: Json | None = None
    grammar: str = ""

    def request(self) -> ChatRequest:
        """What these fields ask for, with no input yet."""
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
        given = [grammar for grammar in grammars if grammar]
        if len(given) > 1:
            raise InvalidRequest("give only one of `response_format`, `json_schema` and `grammar`")
        return given[0] if given else None


class ChoicesEncoder(Encoder):
    """A reply that is a list of choices; subclasses say what a choice holds."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: ChoicesBody, model: str) -> None:
        self.body = body
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model}
        # Every chunk begins with the same bytes.
        head = encode(self._head | {"object": self.chunk_object})
        self._opening = b'data: %b,"choices":[' % head[:-1]
        self._usages: dict[int, Usage] = {}
        # Each choice's log probabilities that wait for the chunk with their tokens' text.
        self._unsent: dict[int, list[Logprob]] = {}

    @abstractmethod
    def piece(self, choice: int, event: Event) -> Json | None:
        """What a chunk's choice holds for this event, if anything."""

    @abstractmethod
    def content(self, choice: int, reply: Reply) -> Json:
        """What a whole reply's choice holds."""

    @abstractmethod
    def _logprobs(self, choice: int, events: list[Logprob]) -> Json:
        """What a choice holds under `logprobs`."""

    def chunk(self, choice: int, piece: Json) -> bytes:
        return b"%b%b]}\n\n" % (self._opening, encode(_choice(choice, piece, None)))

    def event(self, choice: int, event: Event) -> bytes:
        if isinstance(event, Logprob):
            self._unsent.setdefault(choice, []).append(event)
            return b""
        piece = self.piece(choice, event)
        if piece is None:
            return b""
        if unsent := self._unsent.pop(choice, None):
            piece["logprobs"] = self._logprobs(choice, unsent)
        if not isinstance(event, Done):
            return self.chunk(choice, piece)
        self._usages[choice] = event.usage
        last = encode(_choice(choice, piece, event))
        rest = encode({"timings": timings(event.usage)} | warnings_of(event))
        return b"%b%b],%b\n\n" % (self._opening, last, rest.removeprefix(b"{"))

    def end(self) -> bytes:
        options = self.body.stream_options
        if options and options.include_usage:
            return b'%b],"usage":%b}\n\ndata: [DONE]\n\n' % (self._opening, encode(self._usage()))
        return b"data: [DONE]\n\n"

    def failure(self, error: FiresideError) -> bytes:
        return data(error_body(error))

    def whole(self, choices: list[list[Event]]) -> Json:
        entries, endings = [], []
        for index, reply in enumerate(map(fold, choices)):
            assert reply.done
            self._usages[index] = reply.done.usage
            endings.append(reply.done)
            entries.append(_choice(index, self.content(index, reply), reply.done))
        return self._head | {
            "object": self.whole_object,
            "choices": entries,
            "usage": self._usage(),
            "timings": timings(self._usages[0]),
            **warnings_of(*endings),
        }

    def _usage(self) -> Json:
        # A prompt counts once, however many choices it has.
        prompts = [usage for index, usage in self._usages.items() if index % self.body.n == 0]
        prompt = sum(usage.prompt_tokens for usage in prompts)
        completion = sum(usage.completion_tokens for usage in self._usages.values())
        thought = sum(usage.thinking_tokens for usage in self._usages.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
            "completion_tokens_details": {"reasoning_tokens": thought},
        }


def _choice(index: int, fields: Json, done: Done | None) -> Json:
    choice = {"index": index, "logprobs": None, **fields, "finish_reason": None}
    return choice | {"finish_reason": done.finish} | thinking_cut(done) if done else choice


def timings(usage: Usage) -> Json:
    """Under llama-server's names, which some clients display."""
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": usage.prompt_tokens - usage.cached_tokens,
        "prompt_ms": round(usage.prompt_seconds * 1000, 2),
        "prompt_per_second": round(usage.prompt_speed, 2),
        "predicted_n": usage.completion_tokens,
        "predicted_ms": round(usage.completion_seconds * 1000, 2),
        "predicted_per_second": round(usage.completion_speed, 2),
    }
