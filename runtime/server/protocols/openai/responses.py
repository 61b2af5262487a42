"""OpenAI's Responses API: its routes, and decoding a request."""

import asyncio
from collections.abc import Iterator
from typing import Literal, NamedTuple

from aiohttp import web
from msgspec import Struct, structs

from fireside.runtime.core.errors import ContextOverflow
from fireside.runtime.core.requests import ChatRequest, NumLogprobs, Target
from fireside.runtime.server.http.answer import answer, render_prompt
from fireside.runtime.server.http.body import (
    LARGE_BYTES,
    Json,
    convert,
    decode_body,
    offload_if,
    reject_unsupported,
)
from fireside.runtime.server.http.guards import CALLER
from fireside.runtime.server.http.service import SERVICE
from fireside.runtime.server.http.stream import STREAM, Stream, encode, json_response
from fireside.runtime.server.protocols.common import (
    Name,
    Stop,
    Stops,
    reply_model_name,
    stop_strings,
    token_limit,
    warnings_field,
)
from fireside.runtime.server.protocols.fields import apply_chat_options
from fireside.runtime.server.protocols.openai.choices import ResponseFormat
from fireside.runtime.server.protocols.openai.errors import NotStoredError
from fireside.runtime.server.protocols.openai.input_items import items_to_messages, resolve_items
from fireside.runtime.server.protocols.openai.output_items import ResponsesEncoder
from fireside.runtime.server.protocols.openai.tools import RequestTools, ToolOrigin
from fireside.templates.conversation import Conversation, Message, ToolChoice

routes = web.RouteTableDef()

UNSUPPORTED = {
    "conversation": None,
    "prompt": None,
    "background": False,
    "max_tool_calls": None,
    "context_management": None,
}

# Preferences that a local model has no setting for, each with its default. Clients send them
# routinely, so they get a warning and not an error.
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
    # From chat completions, as is `stop`.
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    stop: Stop | Stops = []
    tools: list[Json] = []
    tool_choice: ToolChoice | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: Json = {}
    include: list[str] = []
    top_logprobs: NumLogprobs = 0
    metadata: Json = {}

    def reply_limit(self) -> int | None:
        names = ("max_output_tokens", "max_completion_tokens", "max_tokens")
        limits = (token_limit(getattr(self, name), name) for name in names)
        return min(filter(None, limits), default=None)


class DecodedRequest(NamedTuple):
    body: ResponsesBody
    chat: ChatRequest
    # The JSON of each item of the conversation.
    items: list[bytes]
    origins: dict[str, ToolOrigin]


@routes.post("/v1/responses")
async def responses(request: web.Request) -> web.StreamResponse:
    service, (body, chat, items, origins) = request[SERVICE], await _read(request)
    echoed = {name: getattr(body, name) for name in ECHOED}
    echoed |= {"temperature": chat.sampling.temperature, "top_p": chat.sampling.top_p}
    echoed["model"] = reply_model_name(request, body.model)

    def store_response(response: Json) -> None:
        if body.store:
            outputs = {item["id"]: encode(item) for item in response["output"]}
            service.responses.add(request[CALLER], response["id"], encode(response), items, outputs)

    encoder = ResponsesEncoder(
        echoed,
        origins,
        store_response,
        with_summary=convert(body.reasoning, ReasoningOptions).wants_summary,
        with_encrypted="reasoning.encrypted_content" in body.include,
    )
    try:
        return await _answer(request, body, chat, encoder)
    except (asyncio.CancelledError, ConnectionError):
        if body.stream:
            encoder.cancel()
        raise


@routes.post("/v1/responses/input_tokens")
async def input_tokens(request: web.Request) -> web.Response:
    prompt = await render_prompt(request, (await _read(request)).chat)
    count = {"object": "response.input_tokens", "input_tokens": len(prompt.tokens)}
    return json_response(count | warnings_field(prompt.warnings))


@routes.get(r"/v1/responses/{id:resp_\w+}")
async def retrieve(request: web.Request) -> web.Response:
    reject_unsupported(dict(request.query), {"stream": "false"})
    id = request.match_info["id"]
    if not (body := request[SERVICE].responses.body(request[CALLER], id)):
        raise NotStoredError(404, "Response", id)
    return web.Response(body=body, content_type="application/json")


@routes.delete(r"/v1/responses/{id:resp_\w+}")
async def delete(request: web.Request) -> web.Response:
    id = request.match_info["id"]
    if not request[SERVICE].responses.remove(request[CALLER], id):
        raise NotStoredError(404, "Response", id)
    return json_response({"id": id, "object": "response", "deleted": True})


async def _answer(
    request: web.Request, body: ResponsesBody, chat: ChatRequest, encoder: ResponsesEncoder
) -> web.StreamResponse:
    fallbacks = _truncated_requests(chat) if body.truncation == "auto" else iter(())
    while True:
        try:
            return await answer(request, [chat], encoder, body.stream)
        except ContextOverflow:
            if STREAM in request:
                raise
            if truncated := next(fallbacks, None):
                chat = truncated
                continue
            if body.stream:
                # Codex compacts its history only if this error comes in a stream, as OpenAI's does.
                async with Stream(request, encoder.framing, encoder.failure) as stream:
                    await stream.send(encoder.start(0))
            raise


def _truncated_requests(chat: ChatRequest) -> Iterator[ChatRequest]:
    """Yield the request with about half of its turns, then a quarter, down to the last alone.

    A turn starts at a user's message, so no call loses its result. System messages all stay.
    """
    assert isinstance(chat.input, Conversation)
    messages = chat.input.messages
    starts = [index for index, message in enumerate(messages) if message.role == "user"]
    kept = len(starts)
    while kept := kept // 2:
        # Rounded, so that later requests are cut at the same place and find their prompt cached.
        step = 2 ** max(kept.bit_length() - 2, 0)
        dropped = (len(starts) - kept) // step * step
        cut = starts[dropped]
        rest = [message for message in messages[:cut] if message.role == "system"] + messages[cut:]
        warning = f"the first {dropped:,} of {len(starts):,} turns were left out to fit the context"
        yield structs.replace(
            chat,
            input=structs.replace(chat.input, messages=rest),
            warnings=[*chat.warnings, warning],
        )


async def _read(request: web.Request) -> DecodedRequest:
    store, caller = request[SERVICE].responses, request[CALLER]

    def resolve(fields: Json) -> tuple[Json, ResponsesBody, list[bytes]]:
        body = convert(fields, ResponsesBody)
        return fields, body, resolve_items(body.input, body.previous_response_id, store, caller)

    fields, body, items = await decode_body(request, resolve, UNSUPPORTED)
    # A short request may continue a long stored conversation.
    large = request.content.total_bytes + sum(map(len, items)) > LARGE_BYTES
    return await offload_if(large, lambda: _decode(fields, body, items))


def _decode(fields: Json, body: ResponsesBody, items: list[bytes]) -> DecodedRequest:
    request_tools, warnings = RequestTools(), _ignored_preferences(fields)
    body.tools = [tool for tool in body.tools if request_tools.add([tool])]
    messages = [Message("system", [body.instructions])] if body.instructions else []
    messages += items_to_messages(items, request_tools, warnings)
    conversation = Conversation(
        messages, *request_tools.choose(body.tool_choice), body.parallel_tool_calls
    )
    logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    chat = ChatRequest(
        Target(body.model),
        conversation,
        max_tokens=body.reply_limit(),
        stop=stop_strings(body.stop),
        grammar=body.text.format.grammar() if body.text and body.text.format else None,
        logprobs=body.top_logprobs if logprobs else None,
        warnings=warnings + request_tools.warnings,
    )
    chat = apply_chat_options(chat, fields, [*body.__struct_fields__, *UNSUPPORTED])
    return DecodedRequest(body, chat, items, request_tools.origins)


def _ignored_preferences(fields: Json) -> list[str]:
    return [
        f"`{name}.{key}` was ignored, since a local model has no such setting"
        for (name, key), default in PREFERENCES.items()
        if isinstance(fields.get(name), dict) and fields[name].get(key) not in (None, default)
    ]
