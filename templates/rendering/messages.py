"""Adapts a conversation's messages and tools to the capabilities of one chat template."""

import hashlib
import json
import re
from collections import deque
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from fireside.templates.conversation import Call, Image, Message, Tool
from fireside.templates.dialects import ThinkingStyle
from fireside.templates.errors import TemplateError
from fireside.templates.parsing.calls import fill_slots, format_calls
from fireside.templates.parsing.literals import replace_lone_surrogates
from fireside.templates.parsing.schema import Json
from fireside.templates.prompt import PromptImage
from fireside.templates.rendering.capabilities import Capabilities
from fireside.templates.rendering.pairing import pair_results
from fireside.templates.rendering.placeholders import Placeholders


def tools_as_json(tools: list[Tool]) -> list[Json]:
    return [
        {
            "type": "function",
            "function": {
                "name": tool.name,
                "description": tool.description,
                "parameters": {"type": "object", "properties": {}} | tool.parameters,
            },
        }
        for tool in tools
    ]


class MessageAdapter:
    """Converts the messages of one prompt to a template's dicts, masking markers in all text."""

    def __init__(
        self, caps: Capabilities, style: ThinkingStyle | None, placeholders: Placeholders
    ) -> None:
        self.caps = caps
        self.style = style
        self.placeholders = placeholders
        # For each call, by the client's id: its function's name, and the id that the template gets.
        self._calls: dict[str, tuple[str, str]] = {}
        # The ids of the calls whose results may come next.
        self._pending_call_ids: set[str] = set()

    def adapt(self, messages: list[Message], tools: list[Tool], variables: Json) -> list[Json]:
        caps = self.caps
        if missing := [name for name in caps.required_block_fields if name not in variables]:
            raise TemplateError(
                f"the model's chat template needs {' and '.join(missing)}",
                "give them in the request's chat_template_kwargs",
            )
        fields = {name: variables[name] for name in caps.required_block_fields}
        turns = [self._convert(message) for message in self._split(pair_results(messages))]
        if tools and not caps.renders_tools:
            start = next((n for n, turn in enumerate(turns) if turn["role"] != "system"), 0)
            turns.insert(start, {"role": "system", "content": self._describe_tools(tools)})
        turns = self._merge_system_and_results(turns)
        if caps.needs_alternating_roles:
            turns = _alternate_roles(turns)
        for turn in turns:
            if caps.needs_null_content and "tool_calls" in turn and not turn["content"]:
                turn["content"] = None
            elif caps.needs_content_blocks and (turn["role"] == "user" or not fields):
                turn["content"] = [{"type": "text", "text": turn["content"]} | fields]
        return turns

    def _split(self, messages: list[Message]) -> list[Message]:
        """Give text and calls their own turns where the template would lose one of them."""
        split: list[Message] = []
        for message in messages:
            if message.calls and self.caps.text_in_own_turn and message.text.strip():
                split.append(Message("assistant", message.content))
                message = replace(message, content=[])
            split.append(message)
        return _one_call_per_turn(split) if self.caps.one_call_per_turn else split

    def _convert(self, message: Message) -> Json:
        is_orphan = message.call_id not in self._pending_call_ids
        if message.role != "tool":
            self._pending_call_ids = {call.id for call in message.calls}
        if message.role == "assistant":
            return self._assistant_turn(self._extract_thinking(message))
        text = self._content(message)
        if message.role != "tool":
            return {"role": message.role, "content": text}
        if not self.caps.renders_results or (is_orphan and not self.caps.renders_orphan_results):
            # "result" is a temporary role, which `_merge_system_and_results` turns into "user".
            return {"role": "result", "content": f"<tool_response>\n{text}\n</tool_response>"}
        name, id = self._calls.get(message.call_id) or ("", self._template_id(message.call_id, ""))
        name = self.placeholders.mask(message.name or name)
        return {"role": "tool", "content": text, "tool_call_id": id, "name": name}

    def _content(self, message: Message) -> str:
        """Adjacent texts joined by a newline, with a placeholder for each image."""
        pieces = []
        for is_text, parts in groupby(message.content, key=lambda part: isinstance(part, str)):
            texts = [
                self.placeholders.add(PromptImage(part.data)) if isinstance(part, Image) else part
                for part in parts
            ]
            pieces.append(self.placeholders.mask("\n".join(texts)) if is_text else "".join(texts))
        return "".join(pieces)

    def _extract_thinking(self, message: Message) -> Message:
        """Move a thinking block that the client sent back inside the content to `thinking`."""
        opener, closer = (self.style.opener, self.style.closer) if self.style else ("", "")
        text = message.text.lstrip()
        if not opener or not text.startswith(opener) or closer not in text:
            return message
        thinking, _, answer = text.removeprefix(opener).partition(closer)
        content: list[str | Image] = [answer.lstrip("\n")]
        return replace(message, content=content, thinking=message.thinking or thinking.strip())

    def _assistant_turn(self, message: Message) -> Json:
        thinking = self.placeholders.mask(message.thinking)
        turn = {"role": "assistant", "content": self._content(message)}
        turn["reasoning_content"] = thinking
        if thinking:
            turn |= {"reasoning": thinking, "thinking": thinking, "tool_plan": thinking}
        if not message.calls:
            return turn
        calls = [
            (self.placeholders.mask(call.name), self._arguments(call)) for call in message.calls
        ]
        if not self.caps.renders_calls:
            written = format_calls(self.caps.call_format, calls)
            return turn | {"content": f"{turn['content']}\n{written}".lstrip()}
        tool_calls = []
        for call, (name, arguments) in zip(message.calls, calls, strict=True):
            id = self._template_id(call.id, call.name)
            self._calls[call.id] = call.name, id
            function = {"name": name, "arguments": arguments}
            if self.caps.needs_string_arguments:
                function["arguments"] = json.dumps(arguments, ensure_ascii=False)
            tool_calls.append({"id": id, "type": "function", "function": function})
        return turn | {"tool_calls": tool_calls}

    def _arguments(self, call: Call) -> Any:
        try:
            arguments = json.loads(call.arguments.strip() or "{}", strict=False)
            # An escape can spell half a surrogate pair, which no tokenizer takes.
            arguments = json.loads(
                replace_lone_surrogates(json.dumps(arguments, ensure_ascii=False))
            )
        except (ValueError, RecursionError):
            arguments = None
        # Templates need an object, and a truncated call must not look complete.
        valid = isinstance(arguments, dict)
        return self.placeholders.mask(arguments if valid else {"invalid_json": call.arguments})

    def _template_id(self, id: str, name: str) -> Any:
        id_format = self.caps.call_format.id_format
        if id_format != "HASH":
            return self.placeholders.mask(
                fill_slots(id_format, ID=id, NAME=name, INDEX=str(len(self._calls)))
            )
        if re.fullmatch("[A-Za-z0-9]{9}", id):
            return id
        return hashlib.sha256(id.encode()).hexdigest()[:9]

    def _describe_tools(self, tools: list[Tool]) -> str:
        """Instructions for a model whose template does not list tools."""
        functions = [self.placeholders.mask(tool["function"]) for tool in tools_as_json(tools)]
        definitions = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
        example = format_calls(self.caps.call_format, [("function_name", {"argument": "value"})])
        return (
            f"You can call these functions:\n{definitions}\n\n"
            f"To call one, reply in exactly this form:\n{example}\n\n"
            "Its result comes in the next message. If you need no function, answer in plain text."
        )

    def _merge_system_and_results(self, turns: list[Json]) -> list[Json]:
        """Join adjacent system turns, and adjacent results. Unsupported roles become user turns."""
        caps = self.caps
        merged: list[Json] = []
        allows_first_system = caps.supports_system_role
        if caps.system_needs_user_last and turns[-1]["role"] != "user":
            allows_first_system = False
        for role, group in groupby(turns, key=lambda turn: turn["role"]):
            if role not in ("system", "result"):
                merged += group
                continue
            texts = [turn["content"] for turn in group]
            if role == "result":
                content = "\n".join(texts) + caps.result_suffix
                merged.append({"role": "user", "content": content})
            else:
                allowed = caps.supports_late_system if merged else allows_first_system
                merged.append(
                    {"role": "system" if allowed else "user", "content": "\n\n".join(texts)}
                )
        return merged


def _one_call_per_turn(messages: list[Message]) -> list[Message]:
    """Give each call its own turn, followed by its result. Results must be in the calls' order."""
    split: list[Message] = []
    remaining = deque(messages)
    while remaining:
        message = remaining.popleft()
        split.append(replace(message, calls=message.calls[:1]))
        for number, call in enumerate(message.calls):
            if number:
                split.append(Message("assistant", calls=[call]))
            if remaining and remaining[0].role == "tool" and remaining[0].call_id == call.id:
                split.append(remaining.popleft())
            elif len(message.calls) > 1:
                split.append(Message("tool", ["[no result]"], call_id=call.id))
    return split


def _alternate_roles(turns: list[Json]) -> list[Json]:
    """Make roles alternate, by joining adjacent turns of one role and inserting empty turns."""
    result: list[Json] = []
    for (role, calls), group in groupby(turns, key=lambda t: (t["role"], "tool_calls" in t)):
        run = list(group)
        last = result[-1] if result else {"role": "system"}
        if role == "assistant" and last["role"] == "system":
            result.append({"role": "user", "content": ""})
        elif role == "user" and (last["role"] == "tool" or "tool_calls" in last):
            result.append({"role": "assistant", "content": " "})
        if role != "tool" and not calls:
            run = [run[-1] | {"content": "\n\n".join(turn["content"] for turn in run)}]
        result += run
    return result
