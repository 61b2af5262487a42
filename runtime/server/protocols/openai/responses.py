"""OpenAI's Responses API, without stored state: decoding a request."""

from typing import Any, Literal

from aiohttp import web
from msgspec import Struct

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.requests import Alternatives, ChatRequest, Target
from fireside.runtime.server.http.answer import answer
from fireside.runtime.server.http.body import Json, convert, decoded, image_from_url
from fireside.runtime.server.http.documents import document_from
from fireside.runtime.server.http.service import SERVICE
from fireside.runtime.server.protocols.common import (
    Name,
    json_text,
    sampling_of,
    token_limit,
)
from fireside.runtime.server.protocols.openai.choices import ResponseFormat
from fireside.runtime.server.protocols.openai.items import ItemsEncoder
from fireside.runtime.server.protocols.openai.tools import (
    SEARCH,
    RequestTools,
    custom_arguments,
    flat_name,
)
from fireside.runtime.server.protocols.thinking import with_thinking
from fireside.templates.conversation import Call, Conversation, Image, Message, ToolChoice

routes = web.RouteTableDef()

UNSUPPORTED = {
    "previous_response_id": None,
    "conversation": None,
    "prompt": None,
    "background": False,
    "moderation": None,
}

# The request's fields that a response repeats.
ECHOED = [
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "tool_choice",
    "tools",
]


class ContentPart(Struct):
    type: Literal[
        "input_text",
        "output_text",
        "text",
        "summary_text",
        "reasoning_text",
        "refusal",
        "input_image",
        "input_file",
    ]
    text: str = ""
    refusal: str | None = None
    image_url: str | None = None
    file_data: str | None = None
    filename: str | None = None

    def part(self) -> str | Image:
        if self.type == "input_image":
            return image_from_url(self.image_url or "")
        if self.type == "input_file":
            return document_from(self.file_data, self.filename)
        return self.refusal or self.text


class MessageItem(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[ContentPart]


class ReasoningItem(Struct, tag="reasoning"):
    content: list[ContentPart] | None = None
    summary: list[ContentPart] | None = None


class FunctionCall(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None

    def call(self) -> Call:
        return Call(self.call_id, flat_name(self.name, self.namespace), self.arguments)


class CustomCall(Struct, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None

    def call(self) -> Call:
        arguments = custom_arguments(self.input)
        return Call(self.call_id, flat_name(self.name, self.namespace), arguments)


class SearchCall(Struct, tag="tool_search_call"):
    arguments: Any
    call_id: str | None = None

    def call(self) -> Call:
        return Call(self.call_id or "", SEARCH, json_text(self.arguments))


class FunctionResult(Struct, tag="function_call_output"):
    output: str | list[ContentPart]
    call_id: str | None = None


class CustomResult(FunctionResult, tag="custom_tool_call_output"):
    pass


class SearchResult(Struct, tag="tool_search_output"):
    tools: list[Json]
    call_id: str | None = None


class MoreTools(Struct, tag="additional_tools"):
    tools: list[Json]


Calls = FunctionCall | CustomCall | SearchCall
Results = FunctionResult | CustomResult | SearchResult


class Items(Struct):
    input: list[MessageItem | ReasoningItem | Calls | Results | MoreTools]


class TextOptions(Struct):
    format: ResponseFormat | None = None


class ResponsesBody(Struct, kw_only=True):
    model: Name = ""
    input: str | list[Json]
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: int | None = None
    tools: list[Json] = []
    tool_choice: ToolChoice | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    include: list[str] = []
    top_logprobs: Alternatives = 0
    metadata: Json = {}


@routes.post("/v1/responses")
async def responses(request: web.Request) -> web.StreamResponse:
    body, chat, request_tools = await decoded(request, _decode, UNSUPPORTED)
    echoed = {name: getattr(body, name) for name in ECHOED}
    echoed |= {"temperature": chat.sampling.temperature, "top_p": chat.sampling.top_p}
    echoed["model"] = body.model or request.app[SERVICE].directory.default_name
    return await answer(request, [chat], ItemsEncoder(echoed, request_tools.origins), body.stream)


def _decode(fields: Json) -> tuple[ResponsesBody, ChatRequest, RequestTools]:
    body = convert(fields, ResponsesBody)
    request_tools = RequestTools()
    body.tools = [tool for tool in body.tools if request_tools.add([tool])]
    messages = _messages(body, request_tools)
    conversation = Conversation(
        messages, *request_tools.choose(body.tool_choice), body.parallel_tool_calls
    )
    logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    chat = ChatRequest(
        Target(body.model),
        conversation,
        sampling_of(fields),
        max_tokens=token_limit(body.max_output_tokens, "max_output_tokens"),
        grammar=body.text.format.grammar() if body.text and body.text.format else None,
        logprobs=body.top_logprobs if logprobs else None,
    )
    return body, with_thinking(chat, fields), request_tools


def _messages(body: ResponsesBody, request_tools: RequestTools) -> list[Message]:
    """Items as turns: a thought, a message and calls that follow each other are one turn.

    The tools that items bring go into `request_tools`.
    """
    given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if not given:
        raise InvalidRequest("`input` is empty", "send a text or at least one item")
    messages = [Message("system", [body.instructions])] if body.instructions else []
    for item in convert({"input": [{"type": "message"} | item for item in given]}, Items).input:
        match item:
            case FunctionResult():
                messages.append(Message("tool", _content(item.output), call_id=item.call_id or ""))
            case SearchResult():
                names = ", ".join(request_tools.add(item.tools))
                found = f"You can now call: {names or 'nothing new'}."
                messages.append(Message("tool", [found], call_id=item.call_id or ""))
            case MoreTools():
                request_tools.add(item.tools)
            case FunctionCall() | CustomCall() | SearchCall():
                _assistant(messages).calls.append(item.call())
            case ReasoningItem():
                parts = item.content or item.summary or []
                _assistant(messages).thinking += "\n".join(part.text for part in parts)
            case MessageItem(role="assistant"):
                _assistant(messages).content += _content(item.content)
            case MessageItem():
                role: Literal["user", "system"] = "user" if item.role == "user" else "system"
                messages.append(Message(role, _content(item.content)))
    return messages


def _assistant(messages: list[Message]) -> Message:
    if not messages or messages[-1].role != "assistant":
        messages.append(Message("assistant"))
    return messages[-1]


def _content(content: str | list[ContentPart]) -> list[str | Image]:
    return [content] if isinstance(content, str) else [part.part() for part in content]
