"""OpenAI's Responses API: its routes, and decoding a request."""

import asyncio
from functools import partial
from typing import Literal

from aiohttp import web
from msgspec import Struct

from fireside.runtime.core.callers import Caller
from fireside.runtime.core.errors import ContextOverflow
from fireside.runtime.core.requests import Alternatives, Bias, ChatRequest, Target, Token
from fireside.runtime.server.http.answer import answer
from fireside.runtime.server.http.body import LARGE_BYTES, Json, convert, decoded, refuse
from fireside.runtime.server.http.guards import CALLER
from fireside.runtime.server.http.lanes import aside_if
from fireside.runtime.server.http.response_store import ResponseStore
from fireside.runtime.server.http.service import SERVICE
from fireside.runtime.server.http.stream import STREAM, Stream, encode, json_response
from fireside.runtime.server.protocols.common import Name, Stop, Stops, sampling_of, token_limit
from fireside.runtime.server.protocols.openai.choices import ResponseFormat
from fireside.runtime.server.protocols.openai.errors import NotStored
from fireside.runtime.server.protocols.openai.inputs import all_items, messages_of
from fireside.runtime.server.protocols.openai.items import ItemsEncoder
from fireside.runtime.server.protocols.openai.tools import RequestTools
from fireside.runtime.server.protocols.openai.truncation import shortened
from fireside.runtime.server.protocols.thinking import with_thinking
from fireside.templates.conversation import Conversation, Message, ToolChoice

routes = web.RouteTableDef()

UNSUPPORTED = {
    "conversation": None,
    "prompt": None,
    "background": False,
    "moderation": None,
    "max_tool_calls": None,
    "context_management": [],
    # Those of chat completions, which a program that was moved from there may still send.
    "messages": None,
    "response_format": None,
    "json_schema": None,
    "grammar": "",
    "n": 1,
}

# Preferences that a local model has no setting for, each with its default. Clients send them
# unasked, so they get a warning and not a refusal.
PREFERENCES = {
    ("text", "verbosity"): "medium",
    ("reasoning", "mode"): "standard",
    ("reasoning", "context"): "auto",
    ("prompt_cache_options", "prewarm"): False,
}

# The request's fields that a response repeats.
ECHOED = [
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "store",
    "tool_choice",
    "tools",
    "truncation",
]


class TextOptions(Struct):
    format: ResponseFormat | None = None


class ReasoningOptions(Struct):
    summary: Literal["auto", "concise", "detailed", "none"] | None = None
    # The older name of `summary`.
    generate_summary: Literal["auto", "concise", "detailed"] | None = None

    @property
    def wants_summary(self) -> bool:
        return (self.summary or self.generate_summary or "none") != "none"


class ResponsesBody(Struct, kw_only=True):
    model: Name = ""
    input: str | list[Json] = []
    instructions: str | None = None
    previous_response_id: Name | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    stream: bool = False
    max_output_tokens: int | None = None
    # From chat completions, as are `stop` and `logit_bias`.
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    stop: Stop | Stops = []
    logit_bias: dict[Token, Bias] = {}
    tools: list[Json] = []
    tool_choice: ToolChoice | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: Json = {}
    include: list[str] = []
    top_logprobs: Alternatives = 0
    metadata: Json = {}

    def reply_limit(self) -> int | None:
        names = ("max_output_tokens", "max_completion_tokens", "max_tokens")
        limits = (token_limit(getattr(self, name), name) for name in names)
        return min(filter(None, limits), default=None)


@routes.post("/v1/responses")
async def responses(request: web.Request) -> web.StreamResponse:
    service, caller = request.app[SERVICE], request[CALLER]
    fields, body, items = await decoded(
        request, partial(_read, service.responses, caller), UNSUPPORTED
    )
    # A short request may go on from a long conversation.
    large = sum(map(len, items)) + request.content.total_bytes > LARGE_BYTES
    chat, request_tools = await aside_if(large, lambda: _decode(fields, body, items))
    echoed = {name: getattr(body, name) for name in ECHOED}
    echoed |= {"temperature": chat.sampling.temperature, "top_p": chat.sampling.top_p}
    echoed["model"] = body.model or service.directory.default_name

    def keep(response: Json) -> None:
        if body.store:
            outputs = {item["id"]: encode(item) for item in response["output"]}
            service.responses.add(caller, response["id"], encode(response), items, outputs)

    summarize = convert(body.reasoning, ReasoningOptions).wants_summary
    encoder = ItemsEncoder(echoed, request_tools.origins, summarize, keep)
    try:
        return await _answer(request, body, chat, encoder)
    except (asyncio.CancelledError, ConnectionError):
        encoder.cancel()
        raise


@routes.get(r"/v1/responses/{id:resp_\w+}")
async def retrieve(request: web.Request) -> web.Response:
    refuse(dict(request.query), {"stream": "false"})
    id = request.match_info["id"]
    if not (body := request.app[SERVICE].responses.body(request[CALLER], id)):
        raise NotStored(404, "Response", id)
    return web.Response(body=body, content_type="application/json")


@routes.delete(r"/v1/responses/{id:resp_\w+}")
async def delete(request: web.Request) -> web.Response:
    id = request.match_info["id"]
    if not request.app[SERVICE].responses.remove(request[CALLER], id):
        raise NotStored(404, "Response", id)
    return json_response({"id": id, "object": "response", "deleted": True})


async def _answer(
    request: web.Request, body: ResponsesBody, chat: ChatRequest, encoder: ItemsEncoder
) -> web.StreamResponse:
    fallbacks = shortened(chat) if body.truncation == "auto" else iter(())
    while True:
        try:
            return await answer(request, [chat], encoder, body.stream)
        except ContextOverflow:
            if STREAM in request:
                raise
            if shorter := next(fallbacks, None):
                chat = shorter
                continue
            if body.stream:
                # Codex compacts its history only if this error comes in a stream, as OpenAI's does.
                async with Stream(request, encoder.framing, encoder.failure) as stream:
                    await stream.send(encoder.start(0))
            raise


def _read(
    store: ResponseStore, caller: Caller, fields: Json
) -> tuple[Json, ResponsesBody, list[bytes]]:
    body = convert(fields, ResponsesBody)
    return fields, body, all_items(body.input, body.previous_response_id or "", store, caller)


def _decode(
    fields: Json, body: ResponsesBody, items: list[bytes]
) -> tuple[ChatRequest, RequestTools]:
    request_tools, warnings = RequestTools(), _ignored_preferences(fields)
    body.tools = [tool for tool in body.tools if request_tools.add([tool])]
    messages = [Message("system", [body.instructions])] if body.instructions else []
    messages += messages_of(items, request_tools, warnings)
    conversation = Conversation(
        messages, *request_tools.choose(body.tool_choice), body.parallel_tool_calls
    )
    logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    stops = [body.stop] if isinstance(body.stop, str) else body.stop
    chat = ChatRequest(
        Target(body.model),
        conversation,
        sampling_of(fields),
        max_tokens=body.reply_limit(),
        stop=[stop for stop in stops if stop],
        grammar=body.text.format.grammar() if body.text and body.text.format else None,
        logit_bias=body.logit_bias,
        logprobs=body.top_logprobs if logprobs else None,
        warnings=warnings + request_tools.warnings,
    )
    return with_thinking(chat, fields), request_tools


def _ignored_preferences(fields: Json) -> list[str]:
    return [
        f"`{name}.{key}` was ignored, since a local model has no such setting"
        for (name, key), default in PREFERENCES.items()
        if isinstance(fields.get(name), dict) and fields[name].get(key) not in (None, default)
    ]
