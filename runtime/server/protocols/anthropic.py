"""Anthropic's Messages API."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal

from aiohttp import web
from msgspec import Struct

from fireside.runtime.core.errors import ContextOverflow, FiresideError
from fireside.runtime.core.requests import ChatRequest, Target
from fireside.runtime.documents.attachments import wrap_document
from fireside.runtime.server.http.answer import Encoder, answer, render_prompt
from fireside.runtime.server.http.body import (
    Json,
    convert,
    decode_body,
    image_from_base64,
    image_from_url,
)
from fireside.runtime.server.http.errors import status_of
from fireside.runtime.server.http.stream import SSE, Framing, json_response, sse_event
from fireside.runtime.server.protocols.common import (
    EmptyList,
    Function,
    Name,
    Stops,
    arguments_object,
    decode_document,
    json_text,
    new_id,
    reply_model_name,
    reply_warnings,
    schema_grammar,
    skipped_tool_warning,
    stop_strings,
    token_limit,
    warnings_field,
)
from fireside.runtime.server.protocols.fields import apply_chat_options, message_key_warnings
from fireside.runtime.server.protocols.thinking import thinking_cut
from fireside.templates.conversation import Call, Conversation, Image, Message, ToolChoice
from fireside.templates.events import CallArguments, CallStarted, Done, Event, Text, Thinking, Usage
from fireside.templates.reply import fold

routes = web.RouteTableDef()

# Claude Code starts its system prompt with this line. It differs in each request, and so would
# defeat the prefix cache.
BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")

ERROR_TYPES = {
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
    citations: Json | EmptyList | None = None

    def parts(self) -> list[str | Image]:
        title, source = "\n".join(filter(None, [self.title, self.context])), self.source
        if source.type not in ("text", "content"):
            return [decode_document(source.data, title)]
        parts = _content(source.data or source.content)
        text = "\n".join(part for part in parts if isinstance(part, str))
        return [wrap_document(title, text), *(part for part in parts if isinstance(part, Image))]


class SearchResultBlock(Struct, tag="search_result"):
    source: str
    title: str
    content: list[TextBlock]

    @property
    def text(self) -> str:
        return wrap_document(
            f"{self.title}\n{self.source}", "\n".join(b.text for b in self.content)
        )


ContentBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str


class RedactedBlock(Struct, tag="redacted_thinking"):
    """Thinking that Anthropic encrypted, which nobody else can read."""


class ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json | EmptyList | None = None


class ToolReference(Struct, tag="tool_reference"):
    """What a client's tool search found. The tool itself is among the request's."""

    tool_name: str

    @property
    def text(self) -> str:
        return f"You can now call {self.tool_name}."


class ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[ContentBlock | ToolReference] | None = None
    is_error: bool | None = None


Block = ContentBlock | ThinkingBlock | RedactedBlock | ToolUse | ToolResult


class AnthropicMessage(Struct):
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
    messages: list[AnthropicMessage]
    system: str | list[TextBlock] = ""
    max_tokens: int | None = None
    stream: bool = False
    stop_sequences: Stops = []
    tools: list[Json] = []
    tool_choice: AnthropicToolChoice | None = None
    output_config: OutputOptions | None = None
    output_format: OutputFormat | None = None


def error_body(error: FiresideError) -> Json:
    kind = ERROR_TYPES.get(status_of(error), "invalid_request_error")
    prefix = ""
    if isinstance(error, ContextOverflow):
        # Clients compact their history only on Anthropic's wording, and parse the sizes from it.
        sizes = f"{error.input_tokens} tokens > {error.ctx - 1} maximum: " if error.ctx else ""
        prefix = f"prompt is too long: {sizes}"
    return {"type": "error", "error": {"type": kind, "message": f"{prefix}{error}"}}


@routes.post("/v1/messages")
async def messages(request: web.Request) -> web.StreamResponse:
    body, chat = await decode_body(request, _decode)
    encoder = MessageEncoder(reply_model_name(request, body.model))
    return await answer(request, [chat], encoder, body.stream)


@routes.post("/v1/messages/count_tokens")
async def count_tokens(request: web.Request) -> web.Response:
    _, chat = await decode_body(request, _decode)
    prompt = await render_prompt(request, chat)
    return json_response({"input_tokens": len(prompt.tokens)} | warnings_field(prompt.warnings))


def _decode(fields: Json) -> tuple[MessagesBody, ChatRequest]:
    body = convert(fields, MessagesBody)
    texts = (BILLING_HEADER.sub("", str(text)) for text in _content(body.system))
    system: list[str | Image] = [text for text in texts if text]
    turns = [message for turn in body.messages for message in _messages(turn)]
    tools = [tool for tool in body.tools if _is_custom(tool)]
    # Deferred tools are added in the middle of a chat. Put last, they keep the prefix cached.
    tools.sort(key=lambda tool: bool(tool.get("defer_loading")))
    choice = body.tool_choice or AnthropicToolChoice()
    output = body.output_config or OutputOptions()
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
        warnings=[
            *_skipped_input_warnings(body),
            *message_key_warnings(fields["messages"], AnthropicMessage),
        ],
    )
    return body, apply_chat_options(chat, fields, body.__struct_fields__, thinking_is_opt_in=True)


def _is_custom(tool: Json) -> bool:
    return (tool.get("type") or "custom") == "custom"


def _skipped_input_warnings(body: MessagesBody) -> Iterator[str]:
    yield from (skipped_tool_warning(tool) for tool in body.tools if not _is_custom(tool))
    for turn in body.messages:
        for block in [] if isinstance(turn.content, str) else turn.content:
            match block:
                case RedactedBlock():
                    yield "skipped a `redacted_thinking` block, which only Anthropic can read"
                case DocumentBlock(citations={"enabled": True}):
                    yield "the answer has no citations"


def _messages(turn: AnthropicMessage) -> list[Message]:
    """Convert one message: each tool result becomes a message of its own, before the rest."""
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
                content = _content(block.content or [])
                if block.is_error:
                    content.insert(0, "Error:")
                results.append(Message("tool", content, call_id=block.tool_use_id))
    return results if results and not rest.content else [*results, rest]


def _content(blocks: str | Sequence[ContentBlock | ToolReference]) -> list[str | Image]:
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
    framing = Framing(SSE.content_type, sse_event("ping"))

    def __init__(self, model: str) -> None:
        self._envelope = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._index = -1
        # The type of the block being written.
        self._block_type = ""

    def start(self, prompt_tokens: int) -> bytes:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = _usage(Usage(prompt_tokens))
        return sse_event("message_start", message=self._envelope | empty | {"usage": usage})

    def event(self, choice: int, event: Event) -> bytes:
        match event:
            case Text():
                start = self._ensure_block(_text_block(""))
                return start + self._delta(type="text_delta", text=event.text)
            case Thinking():
                start = self._ensure_block(_thinking_block(""))
                return start + self._delta(type="thinking_delta", thinking=event.text)
            case CallStarted():
                return self._open_block(_tool_use_block(Call(event.id, event.name, "{}")))
            case CallArguments():
                return self._delta(type="input_json_delta", partial_json=event.text)
            case Done():
                delta = sse_event(
                    "message_delta", delta=_stop_fields(event), usage=_usage(event.usage)
                )
                return self._close_block() + delta + sse_event("message_stop")
        return b""

    def failure(self, error: FiresideError) -> bytes:
        return sse_event("error", error=error_body(error)["error"])

    def encode_whole(self, choices: list[list[Event]]) -> Json:
        reply = fold(choices[0])
        assert reply.done
        blocks = [_thinking_block(reply.message.thinking)] if reply.message.thinking else []
        blocks += [_text_block(reply.message.text)] if reply.message.text else []
        blocks += [_tool_use_block(call) for call in reply.message.calls]
        return (
            self._envelope
            | _stop_fields(reply.done)
            | {"content": blocks, "usage": _usage(reply.done.usage)}
        )

    def _ensure_block(self, block: Json) -> bytes:
        return b"" if self._block_type == block["type"] else self._open_block(block)

    def _open_block(self, block: Json) -> bytes:
        closing = self._close_block()
        self._block_type, self._index = block["type"], self._index + 1
        return closing + sse_event("content_block_start", index=self._index, content_block=block)

    def _delta(self, **delta: str) -> bytes:
        return sse_event("content_block_delta", index=self._index, delta=delta)

    def _close_block(self) -> bytes:
        stop = sse_event("content_block_stop", index=self._index) if self._block_type else b""
        if self._block_type == "thinking":
            # The Vercel AI SDK sends a thinking block back only if it had a signature, even an
            # empty one.
            return self._delta(type="signature_delta", signature="") + stop
        return stop


def _text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def _thinking_block(text: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": ""}


def _tool_use_block(call: Call) -> Json:
    arguments = arguments_object(call.arguments)
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _stop_fields(done: Done) -> Json:
    stopped = "stop_sequence" if done.stop else "end_turn"
    reason = {"stop": stopped, "length": "max_tokens", "tool_calls": "tool_use"}[done.finish]
    return (
        {"stop_reason": reason, "stop_sequence": done.stop}
        | thinking_cut(done)
        | reply_warnings(done)
    )


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
