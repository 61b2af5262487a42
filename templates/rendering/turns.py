"""Reshapes a conversation into the messages and tools that one template can take."""

import hashlib
import json
import re
from collections import deque
from itertools import groupby
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from fireside.templates.conversation import Call, Image, Message, Tool
from fireside.templates.dialects import HERMES, CallForm, ThoughtStyle
from fireside.templates.errors import TemplateError
from fireside.templates.parsing.calls import fill, write_calls
from fireside.templates.parsing.literals import whole_characters
from fireside.templates.parsing.schema import Json
from fireside.templates.prompt import Picture
from fireside.templates.rendering.pairing import paired
from fireside.templates.rendering.placeholders import Placeholders


class Habits(Struct, frozen=True):
    """What a template can take, as probing found."""

    # Content must be a list of typed blocks.
    blocks: bool = False
    # The fields that each of a user's blocks needs besides, which the request's variables fill.
    block_fields: tuple[str, ...] = ()
    # `tools` may be None, as Transformers passes it.
    null_tools: bool = True
    system: bool = True
    late_system: bool = True
    # The template shows instructions only beside a question that ends the conversation.
    system_with_question: bool = False
    # User and assistant must take turns.
    alternates: bool = False
    lists_tools: bool = True
    form: CallForm = HERMES
    # The template writes calls itself, with arguments as JSON text and content as None if need be.
    writes_calls: bool = True
    text_arguments: bool = False
    null_content: bool = False
    # Each call of a turn, or the text before them, needs a turn of its own.
    single_calls: bool = False
    text_apart: bool = False
    shows_results: bool = True
    # Also those that do not follow their call.
    shows_stray_results: bool = True
    # What follows results that are sent as the user's message.
    after_results: str = ""


def shape_tools(tools: list[Tool]) -> list[Json]:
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


class Shaper:
    """Shapes the messages of one prompt. All text leaves with its markers hidden."""

    def __init__(self, habits: Habits, style: ThoughtStyle | None, held: Placeholders) -> None:
        self.habits = habits
        self.style = style
        self.held = held
        # By the client's id: a call's function, and the id that the template gets.
        self._calls: dict[str, tuple[str, str]] = {}
        # The ids of the calls whose results may come next.
        self._awaited: set[str] = set()

    def shape(self, messages: list[Message], tools: list[Tool], variables: Json) -> list[Json]:
        habits = self.habits
        if missing := [name for name in habits.block_fields if name not in variables]:
            raise TemplateError(
                f"the model's chat template needs {' and '.join(missing)}",
                "give them in the request's chat_template_kwargs",
            )
        fields = {name: variables[name] for name in habits.block_fields}
        turns = [self._turn(message) for message in self._split(paired(messages))]
        if tools and not habits.lists_tools:
            start = next((n for n, turn in enumerate(turns) if turn["role"] != "system"), 0)
            turns.insert(start, {"role": "system", "content": self._describe(tools)})
        turns = self._merge(turns)
        if habits.alternates:
            turns = _alternate(turns)
        for turn in turns:
            if habits.null_content and "tool_calls" in turn and not turn["content"]:
                turn["content"] = None
            elif habits.blocks and (turn["role"] == "user" or not fields):
                turn["content"] = [{"type": "text", "text": turn["content"]} | fields]
        return turns

    def _split(self, messages: list[Message]) -> list[Message]:
        """Give text and calls their own turns where the template would lose one of them."""
        split: list[Message] = []
        for message in messages:
            if message.calls and self.habits.text_apart and message.text.strip():
                split.append(Message("assistant", message.content))
                message = replace(message, content=[])
            split.append(message)
        return _one_call_a_turn(split) if self.habits.single_calls else split

    def _turn(self, message: Message) -> Json:
        is_stray = message.call_id not in self._awaited
        if message.role != "tool":
            self._awaited = {call.id for call in message.calls}
        if message.role == "assistant":
            return self._reply(self._lift_thought(message))
        text = self._content(message)
        if message.role != "tool":
            return {"role": message.role, "content": text}
        if not self.habits.shows_results or (is_stray and not self.habits.shows_stray_results):
            return {"role": "result", "content": f"<tool_response>\n{text}\n</tool_response>"}
        name, id = self._calls.get(message.call_id) or ("", self._id(message.call_id, ""))
        name = self.held.hide(message.name or name)
        return {"role": "tool", "content": text, "tool_call_id": id, "name": name}

    def _content(self, message: Message) -> str:
        """Neighbouring texts joined by a newline, with a placeholder for each image."""
        pieces = []
        for is_text, parts in groupby(message.content, key=lambda part: isinstance(part, str)):
            texts = [
                self.held.hold(Picture(part.data)) if isinstance(part, Image) else part
                for part in parts
            ]
            pieces.append(self.held.hide("\n".join(texts)) if is_text else "".join(texts))
        return "".join(pieces)

    def _lift_thought(self, message: Message) -> Message:
        """Take out a thought that the client sent back inside the content."""
        opener, closer = (self.style.opener, self.style.closer) if self.style else ("", "")
        text = message.text.lstrip()
        if not opener or not text.startswith(opener) or closer not in text:
            return message
        thought, _, answer = text.removeprefix(opener).partition(closer)
        content: list[str | Image] = [answer.lstrip("\n")]
        return replace(message, content=content, thinking=message.thinking or thought.strip())

    def _reply(self, message: Message) -> Json:
        thought = self.held.hide(message.thinking)
        turn = {"role": "assistant", "content": self._content(message)}
        turn["reasoning_content"] = thought
        if thought:
            turn |= {"reasoning": thought, "thinking": thought, "tool_plan": thought}
        if not message.calls:
            return turn
        calls = [(self.held.hide(call.name), self._arguments(call)) for call in message.calls]
        if not self.habits.writes_calls:
            written = write_calls(self.habits.form, calls)
            return turn | {"content": f"{turn['content']}\n{written}".lstrip()}
        shaped = []
        for call, (name, arguments) in zip(message.calls, calls, strict=True):
            id = self._id(call.id, call.name)
            self._calls[call.id] = call.name, id
            as_text = self.habits.text_arguments and json.dumps(arguments, ensure_ascii=False)
            function = {"name": name, "arguments": as_text or arguments}
            shaped.append({"id": id, "type": "function", "function": function})
        return turn | {"tool_calls": shaped}

    def _arguments(self, call: Call) -> Any:
        try:
            arguments = json.loads(call.arguments.strip() or "{}", strict=False)
            # An escape can spell half a surrogate pair, which no tokenizer takes.
            arguments = json.loads(whole_characters(json.dumps(arguments, ensure_ascii=False)))
        except (ValueError, RecursionError):
            arguments = None
        # Templates need an object, and a call that was cut short must not look whole.
        valid = isinstance(arguments, dict)
        return self.held.hide(arguments if valid else {"invalid_json": call.arguments})

    def _id(self, id: str, name: str) -> Any:
        spelling = self.habits.form.id
        if spelling != "HASH":
            return self.held.hide(fill(spelling, ID=id, NAME=name, INDEX=str(len(self._calls))))
        if re.fullmatch("[A-Za-z0-9]{9}", id):
            return id
        return hashlib.sha256(id.encode()).hexdigest()[:9]

    def _describe(self, tools: list[Tool]) -> str:
        """Instructions for a model whose template does not list tools."""
        functions = [self.held.hide(tool["function"]) for tool in shape_tools(tools)]
        listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
        example = write_calls(self.habits.form, [("function_name", {"argument": "value"})])
        return (
            f"You can call these functions:\n{listed}\n\n"
            f"To call one, reply in exactly this form:\n{example}\n\n"
            "Its result comes in the next message. If you need no function, answer in plain text."
        )

    def _merge(self, turns: list[Json]) -> list[Json]:
        """Join neighbouring system turns. Where the template takes none, they become user turns."""
        habits = self.habits
        merged: list[Json] = []
        first = habits.system and (turns[-1]["role"] == "user" or not habits.system_with_question)
        for role, group in groupby(turns, key=lambda turn: turn["role"]):
            if role not in ("system", "result"):
                merged += group
                continue
            text = ("\n\n" if role == "system" else "\n").join(turn["content"] for turn in group)
            text += habits.after_results if role == "result" else ""
            placed = role == "system" and (habits.late_system if merged else first)
            merged.append({"role": "system" if placed else "user", "content": text})
        return merged


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each call and then its result, given that results are in the order of their calls."""
    split: list[Message] = []
    waiting = deque(messages)
    while waiting:
        message = waiting.popleft()
        split.append(replace(message, calls=message.calls[:1]))
        for number, call in enumerate(message.calls):
            if number:
                split.append(Message("assistant", calls=[call]))
            if waiting and waiting[0].role == "tool" and waiting[0].call_id == call.id:
                split.append(waiting.popleft())
            elif len(message.calls) > 1:
                split.append(Message("tool", ["[no result]"], call_id=call.id))
    return split


def _alternate(turns: list[Json]) -> list[Json]:
    """Join turns of one role, and fill in those that are missing."""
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
