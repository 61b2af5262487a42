"""Reads and writes tool calls in one of the dialects' forms."""

import json
import secrets
from collections.abc import Callable
from typing import Any

from fireside.templates.conversation import Tool
from fireside.templates.dialects import CallForm
from fireside.templates.events import CallArguments, CallStarted, Event
from fireside.templates.parsing.literals import GEMMA_QUOTE, read_json, read_literal
from fireside.templates.parsing.scanner import (
    SLOT,
    Found,
    Markers,
    Pattern,
    Reading,
    Scanner,
    pattern,
)
from fireside.templates.parsing.schema import type_of
from fireside.templates.parsing.tags import TagReader

# What the arguments of each notation may start with.
_STARTS = {"json": '{"', "tags": "<]", "gemma": "{", "python": "("}


def fill(text: str, **slots: str) -> str:
    return SLOT.sub(lambda slot: slots.get(slot[0], slot[0]), text)


def split_call(call: str) -> tuple[str, str | None]:
    """What stands before a call's arguments, and after them. None: it has no arguments."""
    for slot in SLOT.finditer(call):
        if slot[0] == "ARGS":
            return call[: slot.start()], call[slot.end() :]
    return call, None


def type_word(form: CallForm, type: str) -> str:
    """What fills TYPE for a value of a JSON type."""
    string, other = form.types or ("", "")
    return string if type == "string" else other or type.replace("integer", "number")


def write_arguments(form: CallForm, arguments: dict[str, Any]) -> str:
    def value(item: Any) -> str:
        if isinstance(item, str) and form.notation in ("tags", "gemma"):
            return item if form.notation == "tags" else GEMMA_QUOTE + item + GEMMA_QUOTE
        return json.dumps(item, ensure_ascii=False)

    match form.notation:
        case "json":
            return value(arguments)
        case "gemma":
            return "{" + ",".join(f"{key}:{value(item)}" for key, item in arguments.items()) + "}"
        case "python":
            return "(" + ", ".join(f"{key}={value(item)}" for key, item in arguments.items()) + ")"
        case "tags":
            return "".join(
                fill(form.argument, KEY=key, TYPE=type_word(form, type_of(item)), VALUE=value(item))
                for key, item in arguments.items()
            )


def write_calls(form: CallForm, calls: list[tuple[str, dict[str, Any]]]) -> str:
    """Calls, given by name and arguments, as the model would write them."""
    texts = [
        fill(form.call, NAME=name, ARGS=write_arguments(form, given), ID=f"{n:09}", INDEX=str(n))
        for n, (name, given) in enumerate(calls)
    ]
    return form.before + (form.between or "").join(texts) + form.after


class CallReader:
    """Turns the calls of one reply into events."""

    def __init__(
        self, form: CallForm, tools: list[Tool], scanner: Scanner, emit: Callable[[Event], object]
    ) -> None:
        self.form = form
        self.count = 0
        self._parameters = {tool.name: tool.parameters for tool in tools}
        self._scanner = scanner
        self._emit = emit
        # A call's head is the text before its arguments. These are of calls that have none.
        self._bare: set[str] = set()
        later = self._heads(form.between) if form.between else []
        befores = (form.before, *form.other_befores)
        # The heads of the calls that may start a message, and of those that may follow text.
        self.first = [head for before in befores for head in self._heads(before)]
        self.inline = later if form.anchored else self.first
        self._next = Markers(later if form.anchored else later + self._heads(""))
        tails = [split_call(call)[1] or "" for call in form.calls]
        # Models often write one closing brace too few, so each tail is accepted without it too.
        tails += [tail.removeprefix("}") for tail in tails]
        self._tails = Markers(pattern(tail) for tail in dict.fromkeys(tails) if tail.strip())
        self._after = Markers([pattern(form.after)] if form.after else [])
        self._tags = None
        if form.notation == "tags":
            self._tags = TagReader(form, scanner, self._tails, self._next)

    def read(self, head: Found, limit: int | None) -> Reading[bool]:
        """Read the run of calls that starts with `head`. False: one past `limit` has begun."""
        found: Found | None = head
        while found:
            if self.count == limit:
                return False
            yield from self._read_call(found)
            yield from self._scanner.spaces()
            found = yield from self._scanner.take_rest(self._next)
        yield from self._scanner.take_rest(self._after)
        return True

    def _heads(self, lead: str) -> list[Pattern]:
        heads = []
        for call in self.form.calls:
            head, tail = split_call(call)
            heads.append(pattern(lead + head, "" if tail is None else _STARTS[self.form.notation]))
            if tail is None:
                self._bare.add(heads[-1].text)
        return heads

    def _read_call(self, head: Found) -> Reading[None]:
        name = head.slots.get("NAME")
        held: list[str] = []
        if name:
            self._start(name)
        if head.marker.text in self._bare:
            self._fragment("{}")
            return
        emit = self._fragment if name else held.append
        scanner = self._scanner
        yield from scanner.spaces()
        if self._tags:
            whole = yield from self._tags.read(self._parameters.get(name or "", {}), emit)
            unclosed = "}" if whole else ""
        elif self.form.notation == "json":
            unclosed = yield from read_json(scanner, emit)
        else:
            unclosed = yield from read_literal(scanner, emit)
        yield from scanner.spaces()
        tail = yield from scanner.take_rest(self._tails)
        # A call that a token limit cut stays unclosed, since more arguments might have followed.
        if tail or not scanner.cut:
            emit(unclosed)
        if not name:
            self._start(tail.slots.get("NAME", "") if tail else "")
            self._fragment("".join(held))

    def _start(self, name: str) -> None:
        self._emit(CallStarted(self.count, f"call_{secrets.token_hex(12)}", name))
        self.count += 1

    def _fragment(self, text: str) -> None:
        if text:
            self._emit(CallArguments(self.count - 1, text))
