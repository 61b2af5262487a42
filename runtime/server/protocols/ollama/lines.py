"""Ollama's chat, generate and embed."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Literal

from aiohttp import web
from msgspec import Struct

from fireside.runtime.errors import FiresideError, InvalidRequest
from fireside.runtime.request import ChatRequest
from fireside.runtime.server.answer import Encoder, answer
from fireside.runtime.server.body import Json, convert, image_from_base64, read, refuse
from fireside.runtime.server.metrics import RECORD
from fireside.runtime.server.protocols import openai
from fireside.runtime.server.protocols.common import (
    ANY_OBJECT,
    Alternatives,
    FunctionTool,
    Name,
    Sampled,
    Stops,
    arguments_object,
    logprob_entry,
    schema_grammar,
    think_of,
)
from fireside.runtime.server.protocols.openai_chat import ToolCall
from fireside.runtime.server.service import SERVICE
from fireside.runtime.server.stream import LINES, json_response, line
from fireside.templates.events import (
    CallArguments,
    CallStarted,
    Done,
    Event,
    Logprob,
    Text,
    Thinking,
)
from fireside.templates.messages import Call, Conversation, Image, Message, Role, Tool
from fireside.templates.reply import fold

routes = web.RouteTableDef()

UNSUPPORTED: Json = {"suffix": "", "template": "", "context": []}
UNSUPPORTED_OPTIONS = {"mirostat": 0, "typical_p": 1, "tfs_z": 1}


class Options(Sampled, kw_only=True):
    num_predict: int = -1
    stop: Stops = []


class Turn(Struct):
    role: Role
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None

    def message(self) -> Message:
        content: list[str | Image] = [image_from_base64(image) for image in self.images or []]
        return Message(
            self.role,
            [*content, self.content] if self.content else content,
            self.thinking or "",
            [call.function.call(call.id or "") for call in self.tool_calls or []],
            self.tool_call_id or "",
            self.tool_name or "",
        )


class Body(Struct, kw_only=True):
    model: Name = ""
    stream: bool = True
    think: bool | str | None = None
    format: Literal["", "json"] | Json = ""
    options: Json = {}
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    keep_alive: float | str | None = None

    def conversation(self, turns: list[Turn], tools: list[Tool]) -> Conversation:
        think, effort = think_of(self.think) if isinstance(self.think, str) else (self.think, None)
        return Conversation([turn.message() for turn in turns], tools, think=think, effort=effort)


class ChatBody(Body, kw_only=True):
    messages: list[Turn] = []
    tools: list[FunctionTool] = []


class GenerateBody(Body, kw_only=True):
    prompt: str = ""
    system: str = ""
    images: list[str] = []
    raw: bool = False


# How a route spells a message, or a piece of one.
Shape = Callable[[Message], Json]


def error_body(error: FiresideError) -> Json:
    return {"error": str(error)}


@routes.post("/api/chat")
async def chat(request: web.Request) -> web.StreamResponse:
    body = await read(request, ChatBody)
    if not body.messages:
        return await _load(request, body, _chat_shape)
    tools = [tool.function.tool() for tool in body.tools]
    return await _answer(request, body, body.conversation(body.messages, tools), _chat_shape)


@routes.post("/api/generate")
async def generate(request: web.Request) -> web.StreamResponse:
    body = await read(request, GenerateBody, UNSUPPORTED)
    if not body.prompt and not body.images:
        return await _load(request, body, _generate_shape)
    if body.raw and (body.system or body.images):
        raise InvalidRequest("`raw` takes no `system` or `images`", "leave `raw` out")
    turns = [Turn("system", body.system)] if body.system else []
    turns.append(Turn("user", body.prompt, images=body.images))
    input = body.prompt if body.raw else body.conversation(turns, [])
    return await _answer(request, body, input, _generate_shape)


@routes.post("/api/embed")
async def embed(request: web.Request) -> web.Response:
    body = await read(request, openai.EmbedOptions)
    result = await openai.embed(request, body)
    return json_response(
        {
            "model": body.model or request.app[SERVICE].default_name,
            "embeddings": result.vectors,
            "total_duration": _nanoseconds(time.monotonic() - request[RECORD].started),
            "prompt_eval_count": result.tokens,
        }
    )


async def _answer(
    request: web.Request, body: Body, input: Conversation | str, shape: Shape
) -> web.StreamResponse:
    refuse(body.options, UNSUPPORTED_OPTIONS)
    service, options = request.app[SERVICE], convert(body.options, Options)
    grammar = schema_grammar(body.format) if isinstance(body.format, dict) else None
    chat = ChatRequest(
        service.target(body.model),
        input,
        options.sampling(),
        max_tokens=min(options.num_predict, 2**31 - 1) if options.num_predict > 0 else None,
        stop=[stop for stop in options.stop if stop],
        grammar=ANY_OBJECT if body.format == "json" else grammar,
        logprobs=body.top_logprobs if body.logprobs else None,
    )
    encoder = LinesEncoder(body.model or service.default_name, shape)
    return await answer(request, [chat], encoder, body.stream)


async def _load(request: web.Request, body: Body, shape: Shape) -> web.Response:
    """A request with nothing to say loads the model."""
    if body.keep_alive in (0, "0", "0s"):
        raise InvalidRequest("`keep_alive` cannot unload a model", "run `fireside stop MODEL`")
    service = request.app[SERVICE]
    async with service.pool.use(service.target(body.model)):
        head = {"model": body.model or service.default_name, "created_at": datetime.now(UTC)}
    return json_response(head | shape(Message("assistant")) | {"done": True, "done_reason": "load"})


def _chat_shape(message: Message) -> Json:
    fields: Json = {"role": "assistant", "content": message.text}
    if message.thinking:
        fields["thinking"] = message.thinking
    if message.calls:
        fields["tool_calls"] = [_call(index, call) for index, call in enumerate(message.calls)]
    return {"message": fields}


def _call(index: int, call: Call) -> Json:
    function = {"index": index, "name": call.name, "arguments": arguments_object(call.arguments)}
    return {"id": call.id, "function": function}


def _generate_shape(message: Message) -> Json:
    return {"response": message.text} | ({"thinking": message.thinking} if message.thinking else {})


class LinesEncoder(Encoder):
    framing = LINES

    def __init__(self, model: str, shape: Shape) -> None:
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
            "total_duration": _nanoseconds(total),
            "load_duration": _nanoseconds(waited),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(usage.prompt_seconds),
            "eval_count": usage.completion_tokens,
            "eval_duration": _nanoseconds(usage.completion_seconds),
        }


def _nanoseconds(seconds: float) -> int:
    """At least 1, since clients divide by durations."""
    return max(1, round(seconds * 1e9))
