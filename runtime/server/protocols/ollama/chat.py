"""Ollama's /api/chat and /api/generate: decoding a request."""

from typing import Literal

from aiohttp import web
from msgspec import Struct, structs

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.requests import ChatRequest, Infill, NumLogprobs, Target
from fireside.runtime.server.http.answer import answer
from fireside.runtime.server.http.body import Json, convert, decode_body, image_from_base64
from fireside.runtime.server.http.service import SERVICE
from fireside.runtime.server.http.stream import json_response
from fireside.runtime.server.protocols.common import (
    ANY_OBJECT,
    Function,
    Name,
    Stops,
    reply_model_name,
    schema_grammar,
    stop_strings,
)
from fireside.runtime.server.protocols.fields import (
    apply_sampling_options,
    check_other_fields,
    message_key_warnings,
)
from fireside.runtime.server.protocols.ollama.encoder import (
    MessageFields,
    OllamaEncoder,
    chat_fields,
    generate_fields,
)
from fireside.runtime.server.protocols.ollama.fim import has_fim_tokens
from fireside.runtime.server.protocols.ollama.keep_alive import (
    KeepAlive,
    load_or_unload,
    parse_keep_alive,
)
from fireside.runtime.server.protocols.openai.chat import ToolCall
from fireside.runtime.server.protocols.thinking import THINKING_FIELDS, apply_thinking_options
from fireside.templates.conversation import Conversation, Image, Message, Role

routes = web.RouteTableDef()

UNSUPPORTED: Json = {"template": "", "context": []}


class OllamaOptions(Struct, kw_only=True):
    num_predict: int = -1
    stop: Stops = []


class FunctionTool(Struct):
    function: Function


class OllamaMessage(Struct):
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
            [call.call() for call in self.tool_calls or []],
            self.tool_call_id or "",
            self.tool_name or "",
        )


class OllamaBody(Struct, kw_only=True):
    model: Name = ""
    stream: bool = True
    format: Literal["", "json"] | Json = ""
    options: Json = {}
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    keep_alive: KeepAlive = None


class OllamaChatBody(OllamaBody, kw_only=True):
    messages: list[OllamaMessage] = []
    tools: list[FunctionTool] = []


class GenerateBody(OllamaBody, kw_only=True):
    prompt: str = ""
    suffix: str | None = None
    system: str | None = None
    images: list[str] = []
    raw: bool = False

    @property
    def may_be_at_end_of_file(self) -> bool:
        """Whether an empty `suffix` may be an editor's, with the cursor at the end of a file.

        Clients that send every field, as Ollama's own in Go does, send an empty `system` too.
        """
        is_chat = self.system is not None or self.images or self.format
        return self.suffix == "" and not self.raw and not is_chat


@routes.post("/api/chat")
async def chat(request: web.Request) -> web.StreamResponse:
    return await _answer(request, *await decode_body(request, _decode_chat), chat_fields)


@routes.post("/api/generate")
async def generate(request: web.Request) -> web.StreamResponse:
    body, chat = await decode_body(request, _decode_generate, UNSUPPORTED)
    if chat and body.may_be_at_end_of_file:
        resolved = await request[SERVICE].resolver.for_client(body.model)
        if await has_fim_tokens(resolved):
            chat = structs.replace(chat, input=[], infill=Infill(body.prompt, ""))
    return await _answer(request, body, chat, generate_fields)


def _decode_chat(fields: Json) -> tuple[OllamaBody, ChatRequest | None]:
    body = convert(fields, OllamaChatBody)
    if not body.messages:
        _reject_misplaced_input(fields, "prompt", "messages")
        return body, None
    tools = [tool.function.tool() for tool in body.tools]
    conversation = Conversation([turn.message() for turn in body.messages], tools)
    chat = _request(body, fields, conversation)
    chat.warnings += message_key_warnings(fields["messages"], OllamaMessage)
    return body, chat


def _decode_generate(fields: Json) -> tuple[GenerateBody, ChatRequest | None]:
    body = convert(fields, GenerateBody)
    if body.suffix:
        if body.system or body.images:
            raise InvalidRequest("`suffix` takes no `system` or `images`", "leave them out")
        infill = Infill(body.prompt, body.suffix)
        return body, structs.replace(_request(body, fields, []), infill=infill)
    if not body.prompt and not body.images:
        _reject_misplaced_input(fields, "messages", "prompt")
        return body, None
    if body.raw and (body.system or body.images):
        raise InvalidRequest("`raw` takes no `system` or `images`", "leave `raw` out")
    turns = [OllamaMessage("system", body.system)] if body.system else []
    turns.append(OllamaMessage("user", body.prompt, images=body.images))
    input = body.prompt if body.raw else Conversation([turn.message() for turn in turns])
    return body, _request(body, fields, input)


def _reject_misplaced_input(fields: Json, misplaced: str, expected: str) -> None:
    """Reject input under the other route's field, or the request would only load the model."""
    if fields.get(misplaced):
        raise InvalidRequest(f"this route does not read `{misplaced}`", f"send `{expected}`")


def _request(body: OllamaBody, fields: Json, input: Conversation | str | list[int]) -> ChatRequest:
    options = convert(body.options, OllamaOptions)
    grammar = schema_grammar(body.format) if isinstance(body.format, dict) else None
    chat = ChatRequest(
        Target(body.model),
        input,
        max_tokens=min(options.num_predict, 2**31 - 1) if options.num_predict > 0 else None,
        stop=stop_strings(options.stop),
        grammar=ANY_OBJECT if body.format == "json" else grammar,
        logprobs=body.top_logprobs if body.logprobs else None,
        warnings=check_other_fields(fields, [*body.__struct_fields__, *THINKING_FIELDS]),
    )
    chat = apply_sampling_options(chat, body.options, options.__struct_fields__)
    return apply_thinking_options(chat, fields)


async def _answer(
    request: web.Request, body: OllamaBody, chat: ChatRequest | None, message_fields: MessageFields
) -> web.StreamResponse:
    encoder = OllamaEncoder(reply_model_name(request, body.model), message_fields)
    keep_alive_s = parse_keep_alive(body.keep_alive)
    if chat:
        return await answer(request, [chat], encoder, body.stream, keep_alive_s)
    reason = await load_or_unload(request, body.model, keep_alive_s)
    return json_response(encoder.encode_whole([[]]) | {"done": True, "done_reason": reason})
