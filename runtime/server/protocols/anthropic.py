"""Anthropic's Messages API."""

from collections.abc import Sequence
from typing import Literal

from aiohttp import web
from msgspec import Struct

from fireside.runtime.chat import prepare
from fireside.runtime.errors import ContextOverflow, FiresideError
from fireside.runtime.request import ChatRequest
from fireside.runtime.server.answer import Encoder, answer
from fireside.runtime.server.body import Json, convert, image_from_base64, image_from_url, read
from fireside.runtime.server.errors import status_of
from fireside.runtime.server.protocols.common import (
    Function,
    Name,
    Sampled,
    Stops,
    arguments_object,
    is_supported,
    json_text,
    new_id,
    schema_grammar,
    token_limit,
)
from fireside.runtime.server.service import SERVICE, Service
from fireside.runtime.server.stream import EVENTS, Framing, json_response, named_event
from fireside.runtime.settings import Count
from fireside.templates.events import CallArguments, CallStarted, Done, Event, Text, Thinking, Usage
from fireside.templates.messages import Call, Conversation, Image, Message, ToolChoice
from fireside.templates.reply import fold

routes = web.RouteTableDef()

UNSUPPORTED: Json = {"container": None, "mcp_servers": []}

# Claude Code opens with such a block, different in each request, which would defeat the cache.
BILLING = "x-anthropic-billing-header:"

ERROR_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
}
TOOL_CHOICES: dict[str, ToolChoice] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}


class TextBlock(Struct, tag="text"):
    text: str


class Source(Struct):
    data: str | None = None
    url: str = ""


class ImageBlock(Struct, tag="image"):
    source: Source


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str


class RedactedBlock(Struct, tag="redacted_thinking"):
    """Another provider's encrypted thought, of which nothing can be read."""


class ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class ToolReference(Struct, tag="tool_reference"):
    """What a client's tool search found. The tool itself is among the request's."""

    tool_name: str

    @property
    def text(self) -> str:
        return f"You can now call {self.tool_name}."


class ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextBlock | ImageBlock | ToolReference] | None = None
    is_error: bool | None = None


Block = TextBlock | ImageBlock | ThinkingBlock | RedactedBlock | ToolUse | ToolResult


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class Choice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Struct):
    type: str
    budget_tokens: Count | None = None


class Format(Struct):
    schema: Json


class OutputOptions(Struct):
    format: Format | None = None
    effort: str | None = None


class MessagesBody(Sampled, kw_only=True):
    model: Name = ""
    messages: list[Turn]
    system: str | list[TextBlock] = ""
    max_tokens: int | None = None
    stream: bool = False
    stop_sequences: Stops = []
    tools: list[Json] = []
    tool_choice: Choice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions | None = None
    output_format: Format | None = None


def error_body(error: FiresideError) -> Json:
    kind = ERROR_KINDS.get(status_of(error), "invalid_request_error")
    # Clients look for Anthropic's words before they shorten a conversation.
    opening = "prompt is too long: " if isinstance(error, ContextOverflow) else ""
    return {"type": "error", "error": {"type": kind, "message": f"{opening}{error}"}}


@routes.post("/v1/messages")
async def messages(request: web.Request) -> web.StreamResponse:
    service, body = request.app[SERVICE], await read(request, MessagesBody, UNSUPPORTED)
    encoder = MessageEncoder(body.model or service.default_name)
    return await answer(request, [_decode(service, body)], encoder, body.stream)


@routes.post("/v1/messages/count_tokens")
async def count_tokens(request: web.Request) -> web.Response:
    service, body = request.app[SERVICE], await read(request, MessagesBody, UNSUPPORTED)
    prepared = await prepare(service.pool, service.with_template(_decode(service, body)))
    return json_response({"input_tokens": len(prepared.tokens)})


def _decode(service: Service, body: MessagesBody) -> ChatRequest:
    system = [text for text in _content(body.system) if text and not str(text).startswith(BILLING)]
    turns = [message for turn in body.messages for message in _messages(turn)]
    tools = [tool for tool in body.tools if is_supported(tool, "custom")]
    # Those that a search brings in go last, so that the others stay cached.
    tools.sort(key=lambda tool: bool(tool.get("defer_loading")))
    choice, output = body.tool_choice or Choice(), body.output_config or OutputOptions()
    # As with Anthropic, a reply has a thought only if the client asked for one.
    think = body.thinking is not None and body.thinking.type != "disabled"
    conversation = Conversation(
        [Message("system", system), *turns] if system and turns else turns,
        [convert(t | {"parameters": t.get("input_schema")}, Function).tool() for t in tools],
        TOOL_CHOICES[choice.type],
        choice.name if choice.type == "tool" else None,
        not choice.disable_parallel_tool_use,
        think,
        output.effort if think else None,
    )
    format = output.format or body.output_format
    return ChatRequest(
        service.target(body.model),
        conversation,
        body.sampling(),
        max_tokens=token_limit(body.max_tokens, "max_tokens"),
        think_budget=body.thinking.budget_tokens if body.thinking else None,
        stop=[stop for stop in body.stop_sequences if stop],
        grammar=schema_grammar(format.schema) if format else None,
    )


def _messages(turn: Turn) -> list[Message]:
    """A turn's tool results, each a message of its own, and then the rest of it."""
    results, rest = [], Message(turn.role)
    for block in [TextBlock(turn.content)] if isinstance(turn.content, str) else turn.content:
        match block:
            case TextBlock() | ImageBlock():
                rest.content += _content([block])
            case ThinkingBlock():
                rest.thinking += block.thinking
            case ToolUse():
                rest.calls.append(Call(block.id, block.name, json_text(block.input)))
            case ToolResult():
                content = _content("Error:" if block.is_error else [])
                content += _content(block.content or [])
                results.append(Message("tool", content, call_id=block.tool_use_id))
    return results if results and not rest.content else [*results, rest]


def _content(blocks: str | Sequence[TextBlock | ImageBlock | ToolReference]) -> list[str | Image]:
    if isinstance(blocks, str):
        return [blocks]
    return [_image(b.source) if isinstance(b, ImageBlock) else b.text for b in blocks]


def _image(source: Source) -> Image:
    return image_from_url(source.url) if source.data is None else image_from_base64(source.data)


class MessageEncoder(Encoder):
    framing = Framing(EVENTS.content_type, named_event("ping"))

    def __init__(self, model: str) -> None:
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._index = -1
        # The type of the block being written.
        self._kind = ""

    def start(self, prompt_tokens: int) -> bytes:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = _usage(Usage(prompt_tokens))
        return named_event("message_start", message=self._head | empty | {"usage": usage})

    def event(self, choice: int, event: Event) -> bytes:
        match event:
            case Text():
                opening = b"" if self._kind == "text" else self._open(_text(""))
                return opening + self._delta(type="text_delta", text=event.text)
            case Thinking():
                opening = b"" if self._kind == "thinking" else self._open(_thinking(""))
                return opening + self._delta(type="thinking_delta", thinking=event.text)
            case CallStarted():
                return self._open(_tool_use(Call(event.id, event.name, "{}")))
            case CallArguments():
                return self._delta(type="input_json_delta", partial_json=event.text)
            case Done():
                delta = named_event("message_delta", delta=_end(event), usage=_usage(event.usage))
                return self._close() + delta + named_event("message_stop")
        return b""

    def failure(self, error: FiresideError) -> bytes:
        return named_event("error", error=error_body(error)["error"])

    def whole(self, choices: list[list[Event]]) -> Json:
        reply = fold(choices[0])
        assert reply.done
        blocks = [_thinking(reply.message.thinking)] if reply.message.thinking else []
        blocks += [_text(reply.message.text)] if reply.message.text else []
        blocks += [_tool_use(call) for call in reply.message.calls]
        return (
            self._head | _end(reply.done) | {"content": blocks, "usage": _usage(reply.done.usage)}
        )

    def _open(self, block: Json) -> bytes:
        closing = self._close()
        self._kind, self._index = block["type"], self._index + 1
        return closing + named_event("content_block_start", index=self._index, content_block=block)

    def _delta(self, **delta: str) -> bytes:
        return named_event("content_block_delta", index=self._index, delta=delta)

    def _close(self) -> bytes:
        return named_event("content_block_stop", index=self._index) if self._kind else b""


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _thinking(text: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": ""}


def _tool_use(call: Call) -> Json:
    arguments = arguments_object(call.arguments)
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _end(done: Done) -> Json:
    stopped = "stop_sequence" if done.stop else "end_turn"
    reason = {"stop": stopped, "length": "max_tokens", "tool_calls": "tool_use"}[done.finish]
    return {"stop_reason": reason, "stop_sequence": done.stop}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
