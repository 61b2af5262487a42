"""OpenAI's chat completions."""

from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta, Struct

from fireside.runtime.errors import InvalidRequest
from fireside.runtime.server.answer import answer
from fireside.runtime.server.body import Json, image_from_url, read
from fireside.runtime.server.protocols import openai_choices
from fireside.runtime.server.protocols.common import (
    Alternatives,
    FunctionTool,
    json_text,
    logprob_entry,
    think_of,
)
from fireside.runtime.server.protocols.openai_choices import ChoicesBody, ChoicesEncoder
from fireside.runtime.server.service import SERVICE
from fireside.templates.events import (
    CallArguments,
    CallStarted,
    Done,
    Event,
    Logprob,
    Text,
    Thinking,
)
from fireside.templates.messages import Call, Conversation, Image, Message, ToolChoice
from fireside.templates.reply import Reply

routes = web.RouteTableDef()

UNSUPPORTED = openai_choices.UNSUPPORTED | {
    "audio": None,
    "modalities": ["text"],
    "functions": [],
    "function_call": "none",
    "web_search_options": None,
    "moderation": None,
    "chat_template": None,
    "continue_final_message": False,
    "add_generation_prompt": True,
}


class ImageUrl(Struct):
    url: str


class TextPart(Struct, tag="text"):
    text: str


class RefusalPart(Struct, tag="refusal"):
    refusal: str


class ImagePart(Struct, tag="image_url"):
    image_url: ImageUrl | str


class Invocation(Struct):
    name: str
    arguments: str | Json | None = None

    def call(self, id: str) -> Call:
        arguments = self.arguments or {}
        return Call(
            id, self.name, arguments if isinstance(arguments, str) else json_text(arguments)
        )


class ToolCall(Struct):
    function: Invocation
    id: str | None = None


class Turn(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | RefusalPart | ImagePart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def message(self) -> Message:
        parts = [TextPart(self.content)] if isinstance(self.content, str) else self.content or []
        return Message(
            "system" if self.role == "developer" else self.role,
            [_part(part) for part in parts],
            self.reasoning_content or self.reasoning or self.thinking or "",
            [call.function.call(call.id or "") for call in self.tool_calls or []],
            self.tool_call_id or "",
            (self.name or "") if self.role == "tool" else "",
        )


class Named(Struct):
    name: str


class NamedChoice(Struct):
    function: Named


class ChatBody(ChoicesBody, kw_only=True):
    messages: list[Turn]
    tools: list[FunctionTool] = []
    tool_choice: ToolChoice | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    thinking_budget: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = -1
    chat_template_kwargs: Json = {}

    def conversation(self) -> Conversation:
        think, effort = think_of(self.reasoning_effort)
        if self.enable_thinking is not None:
            think = self.enable_thinking
        choice = self.tool_choice
        return Conversation(
            [turn.message() for turn in self.messages],
            [tool.function.tool() for tool in self.tools],
            "required" if isinstance(choice, NamedChoice) else choice,
            choice.function.name if isinstance(choice, NamedChoice) else None,
            self.parallel_tool_calls,
            think,
            effort,
            self.chat_template_kwargs,
        )


@routes.post("/v1/chat/completions")
async def chat_completions(request: web.Request) -> web.StreamResponse:
    service, body = request.app[SERVICE], await read(request, ChatBody, UNSUPPORTED)
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("`top_logprobs` needs `logprobs: true`")
    chats = body.choices(
        service.target(body.model),
        body.conversation(),
        logprobs=body.top_logprobs if body.logprobs else None,
        think_budget=None if body.thinking_budget == -1 else body.thinking_budget,
    )
    encoder = ChatEncoder(body, body.model or service.default_name)
    return await answer(request, chats, encoder, body.stream)


def _part(part: TextPart | RefusalPart | ImagePart) -> str | Image:
    if isinstance(part, ImagePart):
        url = part.image_url
        return image_from_url(url if isinstance(url, str) else url.url)
    return part.text if isinstance(part, TextPart) else part.refusal


class ChatEncoder(ChoicesEncoder):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def start(self, prompt_tokens: int) -> bytes:
        role = {"delta": {"role": "assistant", "content": ""}}
        return b"".join(self.chunk(choice, role) for choice in range(self.body.n))

    def piece(self, choice: int, event: Event) -> Json | None:
        match event:
            case Text():
                return {"delta": {"content": event.text}}
            case Thinking():
                return {"delta": {"reasoning_content": event.text}}
            case CallStarted():
                call = {"index": event.index} | _call(Call(event.id, event.name, ""))
                return {"delta": {"tool_calls": [call]}}
            case CallArguments():
                fragment = {"index": event.index, "function": {"arguments": event.text}}
                return {"delta": {"tool_calls": [fragment]}}
            case Logprob():
                return {"delta": {}, "logprobs": {"content": [logprob_entry(event)]}}
            case Done():
                return {"delta": {}}
        return None

    def content(self, choice: int, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.message.text}
        if reply.message.thinking:
            message["reasoning_content"] = reply.message.thinking
        if reply.message.calls:
            message["content"] = reply.message.text or None
            message["tool_calls"] = [_call(call) for call in reply.message.calls]
        entries = [logprob_entry(event) for event in reply.logprobs]
        return {"message": message, "logprobs": {"content": entries} if entries else None}


def _call(call: Call) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
