"""Parses and formats tool calls in any `ToolCallFormat`."""

import json
import secrets
from collections.abc import Callable
from typing import Any

from fireside.templates.conversation import Tool
from fireside.templates.dialects import ToolCallFormat
from fireside.templates.events import CallArguments, CallStarted, Event
from fireside.templates.parsing.literals import GEMMA_QUOTE, read_json, read_literal
from fireside.templates.parsing.scanner import (
    SLOT,
    MarkerMatch,
    MarkerSet,
    PatternMarker,
    Resumable,
    Scanner,
    pattern,
)
from fireside.templates.parsing.schema import json_type
from fireside.templates.parsing.tags import TagArgumentParser

# The characters that may start the arguments, in each notation.
_ARGUMENT_START_CHARS = {"json": '{"', "tags": "<]", "gemma": "{", "python": "("}
# What a literal notation puts around arguments, between them, and after a key.
LITERAL_PUNCTUATION = {"gemma": ("{", "}", ",", ":"), "python": ("(", ")", ", ", "=")}


def fill_slots(text: str, **slots: str) -> str:
    return SLOT.sub(lambda slot: slots.get(slot[0], slot[0]), text)


def split_call(call: str) -> tuple[str, str | None]:
    """Split a call's pattern at ARGS into its head and its tail. With no ARGS, the tail is None."""
    for slot in SLOT.finditer(call):
        if slot[0] == "ARGS":
            return call[: slot.start()], call[slot.end() :]
    return call, None


def type_name(fmt: ToolCallFormat, type: str) -> str:
    """The text of the TYPE slot for a value of this JSON type."""
    string, other = fmt.type_names or ("", "")
    if type == "string":
        return string
    return other or type.replace("integer", "number")


def format_arguments(fmt: ToolCallFormat, arguments: dict[str, Any]) -> str:
    def value(item: Any) -> str:
        if isinstance(item, str) and fmt.notation in ("tags", "gemma"):
            return item if fmt.notation == "tags" else GEMMA_QUOTE + item + GEMMA_QUOTE
        return json.dumps(item, ensure_ascii=False)

    if fmt.notation == "json":
        return value(arguments)
    if fmt.notation == "tags":
        return "".join(
            fill_slots(
                fmt.argument, KEY=key, TYPE=type_name(fmt, json_type(item)), VALUE=value(item)
            )
            for key, item in arguments.items()
        )
    opening, closing, comma, colon = LITERAL_PUNCTUATION[fmt.notation]
    pairs = (f"{key}{colon}{value(item)}" for key, item in arguments.items())
    return opening + comma.join(pairs) + closing


def format_calls(fmt: ToolCallFormat, calls: list[tuple[str, dict[str, Any]]]) -> str:
    """Format (name, arguments) pairs as the model would write them."""
    texts = [
        fill_slots(
            fmt.call, NAME=name, ARGS=format_arguments(fmt, arguments), ID=f"{n:09}", INDEX=str(n)
        )
        for n, (name, arguments) in enumerate(calls)
    ]
    return fmt.prefix + (fmt.separator or "").join(texts) + fmt.suffix


class ToolCallParser:
    """Parses the tool calls of one reply into `CallStarted` and `CallArguments` events."""

    def __init__(
        self,
        fmt: ToolCallFormat,
        tools: list[Tool],
        scanner: Scanner,
        emit: Callable[[Event], object],
    ) -> None:
        self.fmt = fmt
        self.count = 0
        self._parameters = {tool.name: tool.parameters for tool in tools}
        self._scanner = scanner
        self._emit = emit
        # A call's head is the text before its arguments, and its tail is the text after them.
        later_heads = self._heads(fmt.separator) if fmt.separator else []
        prefixes = (fmt.prefix, *fmt.alt_prefixes)
        # The heads of the calls that may start a message, and of those that may follow text.
        self.message_start_heads = [head for prefix in prefixes for head in self._heads(prefix)]
        self.inline_heads = later_heads if fmt.anchored else self.message_start_heads
        self._next_heads = MarkerSet(later_heads if fmt.anchored else later_heads + self._heads(""))
        tails = [split_call(call)[1] or "" for call in fmt.calls]
        # Models often write one closing brace too few, so each tail is accepted without it too.
        tails += [tail.removeprefix("}") for tail in tails]
        self._tails = MarkerSet(pattern(tail) for tail in dict.fromkeys(tails) if tail.strip())
        self._suffix = MarkerSet([pattern(fmt.suffix)] if fmt.suffix else [])

    def read(self, head: MarkerMatch, max_calls: int | None) -> Resumable[bool]:
        """Parse the run of calls that starts at `head`. Return False if it exceeds `max_calls`."""
        found: MarkerMatch | None = head
        while found:
            if self.count == max_calls:
                return False
            yield from self._read_call(found)
            yield from self._scanner.take_whitespace()
            found = yield from self._scanner.take_or_drop_partial(self._next_heads)
        yield from self._scanner.take_or_drop_partial(self._suffix)
        return True

    def _heads(self, lead: str) -> list[PatternMarker]:
        heads = []
        for call in self.fmt.calls:
            head, tail = split_call(call)
            argument_starts = "" if tail is None else _ARGUMENT_START_CHARS[self.fmt.notation]
            heads.append(pattern(lead + head, argument_starts))
        return heads

    def _read_call(self, head: MarkerMatch) -> Resumable[None]:
        name = head.slots.get("NAME")
        # In some formats the name follows the arguments, which must then wait for it.
        buffered: list[str] = []
        if name:
            self._emit_start(name)
        if "ARGS" not in head.slots:
            self._emit_arguments("{}")
            return
        emit = self._emit_arguments if name else buffered.append
        scanner = self._scanner
        yield from scanner.take_whitespace()
        if self.fmt.notation == "tags":
            tags = TagArgumentParser(self.fmt, scanner, self._tails, self._next_heads)
            complete = yield from tags.read(self._parameters.get(name or "", {}), emit)
            unclosed = "}" if complete else ""
        elif self.fmt.notation == "json":
            unclosed = yield from read_json(scanner, emit)
        else:
            unclosed = yield from read_literal(scanner, emit)
        yield from scanner.take_whitespace()
        tail = yield from scanner.take_or_drop_partial(self._tails)
        # A truncated call stays unclosed, since more arguments might have followed.
        if tail or not scanner.truncated:
            emit(unclosed)
        if not name:
            self._emit_start(tail.slots.get("NAME", "") if tail else "")
            self._emit_arguments("".join(buffered))

    def _emit_start(self, name: str) -> None:
        self._emit(CallStarted(self.count, f"call_{secrets.token_hex(12)}", name))
        self.count += 1

    def _emit_arguments(self, text: str) -> None:
        if text:
            self._emit(CallArguments(self.count - 1, text))
