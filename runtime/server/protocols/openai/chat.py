"""OpenAI's chat completions."""

from collections import defaultdict
from typing import Literal

from aiohttp import web
from msgspec import Struct, structs

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.requests import ChatRequest, NumLogprobs
from fireside.runtime.server.http.answer import answer
from fireside.runtime.server.http.body import Json, convert, decode_body, image_from_url
from fireside.runtime.server.protocols.common import (
    EmptyList,
    decode_document,
    json_text,
    logprob_entry,
    reply_model_name,
)
from fireside.runtime.server.protocols.fields import apply_chat_options, message_key_warnings
from fireside.runtime.server.protocols.openai.choices import ChoicesBody, ChoicesEncoder
from fireside.runtime.server.protocols.openai.tools import (
    RequestTools,
    custom_arguments,
    custom_input,
    flatten_tool,
)
from fireside.templates.conversation import Call, Conversation, Image, Message, ToolChoice
from fireside.templates.events import (
    CallArguments,
    CallStarted,
    Done,
    Event,
    Logprob,
    Text,
    Thinking,
)

routes = web.RouteTableDef()


class ImageUrl(Struct):
    url: str


class TextPart(Struct, tag="text"):
    text: str


class RefusalPart(Struct, tag="refusal"):
    refusal: str


class ImagePart(Struct, tag="image_url"):
    image_url: ImageUrl | str


class InlineFile(Struct):
    file_data: str | None = None
    filename: str | None = None


class FilePart(Struct, tag="file"):
    file: InlineFile


ChatPart = TextPart | RefusalPart | ImagePart | FilePart


class FunctionCall(Struct):
    name: str
    arguments: str | Json | EmptyList | None = None


class CustomCall(Struct):
    name: str
    input: str = ""


class ToolCall(Struct):
    id: str | None = None
    function: FunctionCall | None = None
    custom: CustomCall | None = None

    def call(self) -> Call:
        if self.custom:
            return Call(self.id or "", self.custom.name, custom_arguments(self.custom.input))
        if not self.function:
            raise InvalidRequest("a tool call has neither `function` nor `custom`")
        arguments = self.function.arguments or {}
        text = arguments if isinstance(arguments, str) else json_text(arguments)
        return Call(self.id or "", self.function.name, text)


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ChatPart] | None = None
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
            [call.call() for call in self.tool_calls or []],
            self.tool_call_id or "",
            (self.name or "") if self.role == "tool" else "",
        )


class ChatBody(ChoicesBody, kw_only=True):
    messages: list[ChatMessage]
    tools: list[Json] = []
    tool_choice: ToolChoice | Json = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0


@routes.post("/v1/chat/completions")
async def chat_completions(request: web.Request) -> web.StreamResponse:
    body, chats = await decode_body(request, decode_chat)
    encoder = ChatEncoder(body, reply_model_name(request, body.model))
    return await answer(request, chats, encoder, body.stream)


def decode_chat(fields: Json) -> tuple[ChatBody, list[ChatRequest]]:
    body = convert(fields, ChatBody)
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("`top_logprobs` needs `logprobs: true`")
    request_tools = RequestTools()
    request_tools.add([flatten_tool(tool) for tool in body.tools])
    conversation = Conversation(
        [turn.message() for turn in body.messages],
        *request_tools.choose(body.tool_choice),
        body.parallel_tool_calls,
    )
    warnings = [*request_tools.warnings, *message_key_warnings(fields["messages"], ChatMessage)]
    if any(turn.name and turn.role != "tool" for turn in body.messages):
        warnings.append("the model is not shown the `name` of a message's author")
    logprobs = body.top_logprobs if body.logprobs else None
    chat = structs.replace(body.request(), input=conversation, logprobs=logprobs, warnings=warnings)
    return body, body.choices(apply_chat_options(chat, fields, body.__struct_fields__))


def _part(part: ChatPart) -> str | Image:
    if isinstance(part, FilePart):
        return decode_document(part.file.file_data, part.file.filename)
    if isinstance(part, ImagePart):
        url = part.image_url
        return image_from_url(url if isinstance(url, str) else url.url)
    return part.text if isinstance(part, TextPart) else part.refusal


class ChatEncoder(ChoicesEncoder):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: str) -> None:
        super().__init__(body, model)
        self._custom_tools = {
            flatten_tool(t)["name"] for t in body.tools if t.get("type") == "custom"
        }
        # The arguments of custom calls, by choice and index. Their input is known only at the end.
        self._custom_arguments: dict[int, dict[int, list[str]]] = defaultdict(dict)

    def start(self, prompt_tokens: int) -> bytes:
        role = {"delta": {"role": "assistant", "content": ""}}
        return b"".join(self.chunk(choice, role) for choice in range(self.body.n))

    def event(self, choice: int, event: Event) -> bytes:
        if not isinstance(event, Done) or not self._custom_arguments[choice]:
            return super().event(choice, event)
        calls = [
            {"index": index, "custom": {"input": custom_input("".join(pieces))}}
            for index, pieces in self._custom_arguments[choice].items()
        ]
        return self.chunk(choice, {"delta": {"tool_calls": calls}}) + super().event(choice, event)

    def delta_fields(self, choice: int, event: Event) -> Json | None:
        match event:
            case Text():
                return {"delta": {"content": event.text}}
            case Thinking():
                return {"delta": {"reasoning_content": event.text}}
            case CallStarted():
                if event.name in self._custom_tools:
                    self._custom_arguments[choice][event.index] = []
                call = {"index": event.index} | self._call(Call(event.id, event.name, ""))
                return {"delta": {"tool_calls": [call]}}
            case CallArguments() if event.index in self._custom_arguments[choice]:
                self._custom_arguments[choice][event.index].append(event.text)
            case CallArguments():
                fragment = {"index": event.index, "function": {"arguments": event.text}}
                return {"delta": {"tool_calls": [fragment]}}
            case Done():
                return {"delta": {}}
        return None

    def message_fields(self, message: Message) -> Json:
        fields: Json = {"role": "assistant", "content": message.text}
        if message.thinking:
            fields["reasoning_content"] = message.thinking
        if message.calls:
            fields["content"] = message.text or None
            fields["tool_calls"] = [self._call(call) for call in message.calls]
        return {"message": fields}

    def _logprobs(self, choice: int, events: list[Logprob]) -> Json:
        return {"content": [logprob_entry(event) for event in events]}

    def _call(self, call: Call) -> Json:
        if call.name in self._custom_tools:
            custom = {"name": call.name, "input": custom_input(call.arguments)}
            return {"id": call.id, "type": "custom", "custom": custom}
        function = {"name": call.name, "arguments": call.arguments}
        return {"id": call.id, "type": "function", "function": function}
