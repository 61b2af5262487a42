"""OpenAI's Responses API, without stored state: decoding a request."""

from typing import Any, Literal

from aiohttp import web
from msgspec import Struct

from fireside.runtime.errors import InvalidRequest
from fireside.runtime.request import ChatRequest
from fireside.runtime.server.answer import answer
from fireside.runtime.server.body import Json, convert, image_from_url, read
from fireside.runtime.server.protocols.common import (
    Alternatives,
    Name,
    Sampled,
    json_text,
    think_of,
    token_limit,
)
from fireside.runtime.server.protocols.openai_choices import ResponseFormat
from fireside.runtime.server.protocols.openai_items import ItemsEncoder
from fireside.runtime.server.protocols.openai_tools import SEARCH, Toolbox, flat_name
from fireside.runtime.server.service import SERVICE
from fireside.templates.messages import Call, Conversation, Image, Message, ToolChoice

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
    "temperature",
    "tool_choice",
    "tools",
    "top_p",
]


class Part(Struct):
    type: Literal[
        "input_text", "output_text", "text", "summary_text", "reasoning_text", "input_image"
    ]
    text: str = ""
    image_url: str | None = None


class Turn(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part]


class Thought(Struct, tag="reasoning"):
    content: list[Part] | None = None
    summary: list[Part] | None = None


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
        arguments = json_text({"input": self.input})
        return Call(self.call_id, flat_name(self.name, self.namespace), arguments)


class SearchCall(Struct, tag="tool_search_call"):
    arguments: Any
    call_id: str | None = None

    def call(self) -> Call:
        return Call(self.call_id or "", SEARCH, json_text(self.arguments))


class FunctionResult(Struct, tag="function_call_output"):
    output: str | list[Part]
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
    input: list[Turn | Thought | Calls | Results | MoreTools]


class NamedChoice(Struct):
    type: Literal["function", "custom"]
    name: str


class Reasoning(Struct):
    effort: str | None = None


class TextOptions(Struct):
    format: ResponseFormat | None = None


class ResponsesBody(Sampled, kw_only=True):
    model: Name = ""
    input: str | list[Json]
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: int | None = None
    tools: list[Json] = []
    tool_choice: ToolChoice | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning | None = None
    text: TextOptions | None = None
    include: list[str] = []
    top_logprobs: Alternatives = 0
    metadata: Json = {}


@routes.post("/v1/responses")
async def responses(request: web.Request) -> web.StreamResponse:
    service, body = request.app[SERVICE], await read(request, ResponsesBody, UNSUPPORTED)
    toolbox, choice = Toolbox(), body.tool_choice
    body.tools = [tool for tool in body.tools if toolbox.add([tool])]
    messages = _messages(body, toolbox)
    conversation = Conversation(
        messages,
        list(toolbox.tools.values()),
        "required" if isinstance(choice, NamedChoice) else choice,
        choice.name if isinstance(choice, NamedChoice) else None,
        body.parallel_tool_calls,
        *think_of(body.reasoning.effort if body.reasoning else None),
    )
    logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    chat = ChatRequest(
        service.target(body.model),
        conversation,
        body.sampling(),
        max_tokens=token_limit(body.max_output_tokens, "max_output_tokens"),
        grammar=body.text.format.grammar() if body.text and body.text.format else None,
        logprobs=body.top_logprobs if logprobs else None,
    )
    echoed = {name: getattr(body, name) for name in ECHOED}
    encoder = ItemsEncoder(echoed | {"model": body.model or service.default_name}, toolbox.origins)
    return await answer(request, [chat], encoder, body.stream)


def _messages(body: ResponsesBody, toolbox: Toolbox) -> list[Message]:
    """Items as turns: a thought, a message and calls that follow each other are one turn.

    The tools that items bring go into `toolbox`.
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
                found = f"You can now call: {', '.join(toolbox.add(item.tools)) or 'nothing new'}."
                messages.append(Message("tool", [found], call_id=item.call_id or ""))
            case MoreTools():
                toolbox.add(item.tools)
            case FunctionCall() | CustomCall() | SearchCall():
                _assistant(messages).calls.append(item.call())
            case Thought():
                parts = item.content or item.summary or []
                _assistant(messages).thinking += "\n".join(part.text for part in parts)
            case Turn(role="assistant"):
                _assistant(messages).content += _content(item.content)
            case Turn():
                role: Literal["user", "system"] = "user" if item.role == "user" else "system"
                messages.append(Message(role, _content(item.content)))
    return messages


def _assistant(messages: list[Message]) -> Message:
    if not messages or messages[-1].role != "assistant":
        messages.append(Message("assistant"))
    return messages[-1]


def _content(content: str | list[Part]) -> list[str | Image]:
    if isinstance(content, str):
        return [content]
    return [
        image_from_url(part.image_url or "") if part.type == "input_image" else part.text
        for part in content
    ]
