"""OpenAI's Responses API, without stored state: decoding a request."""

from typing import Literal

from aiohttp import web
from msgspec import Struct

from fireside.runtime.errors import InvalidRequest
from fireside.runtime.request import ChatRequest
from fireside.runtime.server.answer import answer
from fireside.runtime.server.body import Json, convert, image_from_url, read
from fireside.runtime.server.protocols.common import (
    Alternatives,
    Function,
    Name,
    Sampled,
    is_function,
    think_of,
    token_limit,
)
from fireside.runtime.server.protocols.openai_choices import ResponseFormat
from fireside.runtime.server.protocols.openai_items import ItemsEncoder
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


class FunctionResult(Struct, tag="function_call_output"):
    call_id: str
    output: str | list[Part]


class Items(Struct):
    input: list[Turn | Thought | FunctionCall | FunctionResult]


class NamedChoice(Struct):
    type: Literal["function"]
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
    body.tools = [tool for tool in body.tools if is_function(tool, "function")]
    choice = body.tool_choice
    conversation = Conversation(
        _messages(body),
        [convert(tool, Function).tool() for tool in body.tools],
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
    encoder = ItemsEncoder(echoed | {"model": body.model or service.default_name})
    return await answer(request, [chat], encoder, body.stream)


def _messages(body: ResponsesBody) -> list[Message]:
    """Items as turns: a thought, a message and calls that follow each other are one turn."""
    given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if not given:
        raise InvalidRequest("`input` is empty", "send a text or at least one item")
    messages = [Message("system", [body.instructions])] if body.instructions else []
    for item in convert({"input": [{"type": "message"} | item for item in given]}, Items).input:
        match item:
            case FunctionResult():
                messages.append(Message("tool", _content(item.output), call_id=item.call_id))
            case FunctionCall():
                _assistant(messages).calls.append(Call(item.call_id, item.name, item.arguments))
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
