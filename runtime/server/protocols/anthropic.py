"""Anthropic's Messages API."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal

from aiohttp import web
from msgspec import Struct

from fireside.runtime.core.errors import ContextOverflow, FiresideError
from fireside.runtime.core.requests import ChatRequest, Target
from fireside.runtime.server.http.answer import Encoder, answer, render_prompt
from fireside.runtime.server.http.body import (
    Json,
    convert,
    decoded,
    image_from_base64,
    image_from_url,
)
from fireside.runtime.server.http.documents import document_from, framed
from fireside.runtime.server.http.errors import status_of
from fireside.runtime.server.http.stream import EVENTS, Framing, json_response, named_event
from fireside.runtime.server.protocols.common import (
    Empty,
    Function,
    Name,
    Stops,
    arguments_object,
    json_text,
    new_id,
    reply_model_name,
    schema_grammar,
    skipped_tool,
    stop_strings,
    token_limit,
    warnings_field,
    warnings_of,
)
from fireside.runtime.server.protocols.fields import ignored_in_messages, with_options
from fireside.runtime.server.protocols.thinking import THINKING_FIELDS, thinking_cut, with_thinking
from fireside.templates.conversation import Call, Conversation, Image, Message, ToolChoice
from fireside.templates.events import CallArguments, CallStarted, Done, Event, Text, Thinking, Usage
from fireside.templates.reply import fold

routes = web.RouteTableDef()

# Claude Code opens with such a line, different in each request, which would defeat the cache.
BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")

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


class ImageSource(Struct):
    data: str | None = None
    url: str = ""


class ImageBlock(Struct, tag="image"):
    source: ImageSource


class DocumentSource(Struct):
    type: Literal["base64", "text", "content", "url", "file"]
    data: str | None = None
    content: str | list[TextBlock | ImageBlock] = ""


class DocumentBlock(Struct, tag="document"):
    source: DocumentSource
    title: str | None = None
    context: str | None = None
    citations: Json | Empty | None = None

    def parts(self) -> list[str | Image]:
        title, source = "\n".join(filter(None, [self.title, self.context])), self.source
        if source.type not in ("text", "content"):
            return [document_from(source.data, title)]
        parts = _content(source.data or source.content)
        text = "\n".join(part for part in parts if isinstance(part, str))
        return [framed(title, text), *(part for part in parts if isinstance(part, Image))]


class SearchResultBlock(Struct, tag="search_result"):
    source: str
    title: str
    content: list[TextBlock]

    @property
    def text(self) -> str:
        return framed(f"{self.title}\n{self.source}", "\n".join(b.text for b in self.content))


Material = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str


class RedactedBlock(Struct, tag="redacted_thinking"):
    """Another provider's encrypted thought, of which nothing can be read."""


class ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json | Empty | None = None


class ToolReference(Struct, tag="tool_reference"):
    """What a client's tool search found. The tool itself is among the request's."""

    tool_name: str

    @property
    def text(self) -> str:
        return f"You can now call {self.tool_name}."


class ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[Material | ToolReference] | None = None
    is_error: bool | None = None


Block = Material | ThinkingBlock | RedactedBlock | ToolUse | ToolResult


class AnthropicTurn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class AnthropicToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class OutputFormat(Struct):
    schema: Json


class OutputOptions(Struct):
    format: OutputFormat | None = None


class MessagesBody(Struct, kw_only=True):
    model: Name = ""
    messages: list[AnthropicTurn]
    system: str | list[TextBlock] = ""
    max_tokens: int | None = None
    stream: bool = False
    stop_sequences: Stops = []
    tools: list[Json] = []
    tool_choice: AnthropicToolChoice | None = None
    output_config: OutputOptions | None = None
    output_format: OutputFormat | None = None


def error_body(error: FiresideError) -> Json:
    kind = ERROR_KINDS.get(status_of(error), "invalid_request_error")
    opening = ""
    if isinstance(error, ContextOverflow):
        # Clients look for Anthropic's words before they shorten a conversation, and read the sizes.
        sizes = f"{error.input_tokens} tokens > {error.ctx - 1} maximum: " if error.ctx else ""
        opening = f"prompt is too long: {sizes}"
    return {"type": "error", "error": {"type": kind, "message": f"{opening}{error}"}}


@routes.post("/v1/messages")
async def messages(request: web.Request) -> web.StreamResponse:
    body, chat = await decoded(request, _decode)
    encoder = MessageEncoder(reply_model_name(request, body.model))
    return await answer(request, [chat], encoder, body.stream)


@routes.post("/v1/messages/count_tokens")
async def count_tokens(request: web.Request) -> web.Response:
    _, chat = await decoded(request, _decode)
    prepared = await render_prompt(request, chat)
    return json_response({"input_tokens": len(prepared.tokens)} | warnings_field(prepared.warnings))


def _decode(fields: Json) -> tuple[MessagesBody, ChatRequest]:
    body = convert(fields, MessagesBody)
    texts = (BILLING.sub("", str(text)) for text in _content(body.system))
    system: list[str | Image] = [text for text in texts if text]
    turns = [message for turn in body.messages for message in _messages(turn)]
    tools = [tool for tool in body.tools if _is_custom(tool)]
    # Deferred tools join in the middle of a chat. Put last, they leave the prompt's start cached.
    tools.sort(key=lambda tool: bool(tool.get("defer_loading")))
    choice, output = (
        body.tool_choice or AnthropicToolChoice(),
        body.output_config or OutputOptions(),
    )
    conversation = Conversation(
        [Message("system", system), *turns] if system and turns else turns,
        [convert(tool, Function).tool() for tool in tools],
        TOOL_CHOICES[choice.type],
        choice.name if choice.type == "tool" else None,
        not choice.disable_parallel_tool_use,
    )
    format = output.format or body.output_format
    chat = ChatRequest(
        Target(body.model),
        conversation,
        max_tokens=token_limit(body.max_tokens, "max_tokens"),
        stop=stop_strings(body.stop_sequences),
        grammar=schema_grammar(format.schema) if format else None,
        warnings=[*_left_out(body), *ignored_in_messages(fields["messages"], AnthropicTurn)],
    )
    chat = with_options(chat, fields, [*body.__struct_fields__, *THINKING_FIELDS])
    return body, with_thinking(chat, fields, opt_in=True)


def _is_custom(tool: Json) -> bool:
    return (tool.get("type") or "custom") == "custom"


def _left_out(body: MessagesBody) -> Iterator[str]:
    yield from (skipped_tool(tool) for tool in body.tools if not _is_custom(tool))
    for turn in body.messages:
        for block in [] if isinstance(turn.content, str) else turn.content:
            match block:
                case RedactedBlock():
                    yield "skipped a `redacted_thinking` block, which only Anthropic can read"
                case DocumentBlock(citations={"enabled": True}):
                    yield "the answer has no citations"


def _messages(turn: AnthropicTurn) -> list[Message]:
    """A turn's tool results, each a message of its own, and then the rest of it."""
    results, rest = [], Message(turn.role)
    for block in [TextBlock(turn.content)] if isinstance(turn.content, str) else turn.content:
        match block:
            case TextBlock() | ImageBlock() | DocumentBlock() | SearchResultBlock():
                rest.content += _content([block])
            case ThinkingBlock():
                rest.thinking += block.thinking
            case ToolUse():
                rest.calls.append(Call(block.id, block.name, json_text(block.input or {})))
            case ToolResult():
                content = _content("Error:" if block.is_error else [])
                content += _content(block.content or [])
                results.append(Message("tool", content, call_id=block.tool_use_id))
    return results if results and not rest.content else [*results, rest]


def _content(blocks: str | Sequence[Material | ToolReference]) -> list[str | Image]:
    if isinstance(blocks, str):
        return [blocks]
    parts: list[str | Image] = []
    for block in blocks:
        if isinstance(block, DocumentBlock):
            parts += block.parts()
        else:
            parts.append(_image(block.source) if isinstance(block, ImageBlock) else block.text)
    return parts


def _image(source: ImageSource) -> Image:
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
        stop = named_event("content_block_stop", index=self._index) if self._kind else b""
        if self._kind == "thinking":
            # The Vercel AI SDK sends a thought back only if a signature came, even an empty one.
            return self._delta(type="signature_delta", signature="") + stop
        return stop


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
    return (
        {"stop_reason": reason, "stop_sequence": done.stop} | thinking_cut(done) | warnings_of(done)
    )


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
