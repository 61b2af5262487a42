"""OpenAI's Responses API: converts input items, sent or stored, to messages."""

from typing import Any, Literal

from msgspec import Struct

from fireside.runtime.core.callers import Caller
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.server.http.body import MAX_BYTES, Json, convert, image_from_url, parse
from fireside.runtime.server.http.response_store import ResponseStore
from fireside.runtime.server.http.stream import encode
from fireside.runtime.server.protocols.common import decode_document, json_text
from fireside.runtime.server.protocols.fields import message_key_warnings
from fireside.runtime.server.protocols.openai.errors import NotStoredError
from fireside.runtime.server.protocols.openai.output_items import PLAINTEXT_PREFIX
from fireside.runtime.server.protocols.openai.tools import (
    TOOL_SEARCH,
    RequestTools,
    custom_arguments,
    flat_name,
)
from fireside.templates.conversation import Call, Image, Message

ENCRYPTED_WARNING = (
    "a reasoning item was left out, since only the provider that encrypted it can read it"
)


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
            return decode_document(self.file_data, self.filename)
        return self.refusal or self.text


class MessageItem(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[ContentPart]


class ReasoningItem(Struct, tag="reasoning"):
    content: list[ContentPart] | None = None
    summary: list[ContentPart] | None = None
    encrypted_content: str | None = None

    def thinking(self) -> str:
        """The thinking text. Clients may send it back in any of the three fields."""
        if self.encrypted_content and self.encrypted_content.startswith(PLAINTEXT_PREFIX):
            return self.encrypted_content.removeprefix(PLAINTEXT_PREFIX)
        content, summary = (
            "\n".join(part.text for part in parts or []) for parts in (self.content, self.summary)
        )
        return content or summary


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
        return Call(self.call_id or "", TOOL_SEARCH, json_text(self.arguments))


class FunctionResult(Struct, tag="function_call_output"):
    output: str | list[ContentPart]
    call_id: str | None = None


class CustomResult(FunctionResult, tag="custom_tool_call_output"):
    pass


class SearchResult(Struct, tag="tool_search_output"):
    tools: list[Json]
    call_id: str | None = None


class AdditionalTools(Struct, tag="additional_tools"):
    tools: list[Json]


Calls = FunctionCall | CustomCall | SearchCall
Results = FunctionResult | CustomResult | SearchResult


class ItemReference(Struct):
    id: str


class Items(Struct):
    input: list[MessageItem | ReasoningItem | Calls | Results | AdditionalTools]


def resolve_items(
    input_items: str | list[Json], previous_id: str | None, store: ResponseStore, caller: Caller
) -> list[bytes]:
    """The JSON of each item of the conversation, with references to stored ones resolved."""
    items = store.conversation(caller, previous_id) if previous_id else []
    if previous_id and not items:
        param, code = "previous_response_id", "previous_response_not_found"
        raise NotStoredError(400, "Previous response", previous_id, param, code)
    if isinstance(input_items, str):
        input_items = [{"role": "user", "content": input_items}]
    items += [_resolve_item(item, store, caller) for item in input_items]
    if not items:
        raise InvalidRequest("`input` is empty", "send a text or at least one item")
    if sum(map(len, items)) > MAX_BYTES:
        raise InvalidRequest(
            f"the conversation is larger than the limit of {MAX_BYTES // 2**20} MiB",
            "start a new one",
        )
    return items


def _resolve_item(item: Json, store: ResponseStore, caller: Caller) -> bytes:
    kind = item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message")
    if kind == "item_reference":
        id = convert(item, ItemReference).id
        if not (stored := store.item(caller, id)):
            raise NotStoredError(404, "Item", id, "input")
        return stored
    # Clients that assume the reasoning is hidden from them send back only its id.
    if kind == "reasoning" and not (item.get("content") or item.get("summary")):
        return store.item(caller, str(item.get("id"))) or encode(item)
    return encode(item | {"type": kind})


def items_to_messages(
    items: list[bytes], request_tools: RequestTools, warnings: list[str]
) -> list[Message]:
    """Convert items to messages. Adjacent reasoning, text and calls make one assistant turn.

    Tools that the items declare are added to `request_tools`, and skipped input to `warnings`.
    """
    fields = {"input": parse(b"[%b]" % b",".join(items), "the conversation")}
    messages: list[Message] = []
    message_items = (item for item in fields["input"] if item["type"] == "message")
    warnings += message_key_warnings(message_items, MessageItem)
    for item in convert(fields, Items).input:
        match item:
            case FunctionResult():
                messages.append(Message("tool", _content(item.output), call_id=item.call_id or ""))
            case SearchResult():
                names = ", ".join(request_tools.add(item.tools))
                found = f"You can now call: {names or 'nothing new'}."
                messages.append(Message("tool", [found], call_id=item.call_id or ""))
            case AdditionalTools():
                request_tools.add(item.tools)
            case FunctionCall() | CustomCall() | SearchCall():
                _current_assistant_turn(messages).calls.append(item.call())
            case ReasoningItem():
                if thinking := item.thinking():
                    _current_assistant_turn(messages).thinking += thinking
                elif item.encrypted_content and ENCRYPTED_WARNING not in warnings:
                    warnings.append(ENCRYPTED_WARNING)
            case MessageItem(role="assistant"):
                _current_assistant_turn(messages).content += _content(item.content)
            case MessageItem():
                role: Literal["user", "system"] = "user" if item.role == "user" else "system"
                messages.append(Message(role, _content(item.content)))
    return messages


def _current_assistant_turn(messages: list[Message]) -> Message:
    if not messages or messages[-1].role != "assistant":
        messages.append(Message("assistant"))
    return messages[-1]


def _content(content: str | list[ContentPart]) -> list[str | Image]:
    return [content] if isinstance(content, str) else [part.part() for part in content]
