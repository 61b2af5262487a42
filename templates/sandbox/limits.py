"""Bounds the time and memory of a template, which is a stranger's program."""

import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

MAX_SOURCE = 256 * 1024
MAX_SECONDS = 5.0
# In characters: any one text, the prompt included, and all that one rendering builds.
MAX_TEXT = 64 * 1024 * 1024
MAX_BUILT = 512 * 1024 * 1024
MAX_BITS = 4096
# How many characters an item of a list or dict counts as, beyond its own text.
ITEM = 16


class OverLimitError(Exception):
    pass


class Budget:
    """What one rendering has used. Time is the thread's own, so a busy machine refuses nothing."""

    def __init__(self) -> None:
        self.deadline = time.thread_time() + MAX_SECONDS
        self.steps = 0
        self.built = 0

    def step(self) -> None:
        self.steps += 1
        if self.steps % 32 == 0 and time.thread_time() > self.deadline:
            raise OverLimitError(f"it ran for more than {MAX_SECONDS:g} seconds")

    def build(self, size: int) -> None:
        """Account for a value of `size` characters, before it is made."""
        self.step()
        self.built += size
        if size > MAX_TEXT:
            raise OverLimitError(f"it made a text of more than {MAX_TEXT:,} characters")
        if self.built > MAX_BUILT:
            raise OverLimitError(f"it made more than {MAX_BUILT:,} characters in all")


budget: ContextVar[Budget] = ContextVar("budget")


@contextmanager
def limited() -> Iterator[None]:
    """Run under a fresh budget, unless one is running already."""
    token = budget.set(budget.get(Budget()))
    try:
        yield
    finally:
        budget.reset(token)


def paced(items: Iterable[Any]) -> Iterator[Any]:
    step = budget.get().step
    for item in items:
        step()
        yield item


def weight(value: Any) -> int:
    """About how many characters a value prints as, counted no further than the limit."""
    if isinstance(value, str):
        return len(value)
    total, waiting = 0, [value]
    while waiting and total <= MAX_TEXT:
        item = waiting.pop()
        if isinstance(item, str):
            total += len(item)
        elif isinstance(item, list | tuple | dict | range):
            total += ITEM * len(item)
            waiting += [*item, *item.values()] if isinstance(item, dict) else item
    return total


def operation_size(operator: str, left: Any, right: Any) -> int:
    """How large the result of `left operator right` can be."""
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length()
        if (bits * right if operator == "**" else bits + right.bit_length()) > MAX_BITS:
            raise OverLimitError(f"it made a number of more than {MAX_BITS:,} bits")
        return 0
    if operator == "+" and isinstance(left, Sized) and isinstance(right, Sized):
        return (len(left) + len(right)) * (1 if isinstance(left, str) else ITEM)
    if operator == "*":
        count, repeated = (left, right) if isinstance(left, int) else (right, left)
        return max(0, count) * weight(repeated) if isinstance(count, int) else 0
    if operator == "%" and isinstance(left, str):
        return call_size("format", [left, *(right if isinstance(right, tuple) else [right])])
    return 0


def call_size(name: str, arguments: list[Any]) -> int:
    """How large the result of a filter or method can be. The first argument is its subject."""
    subject, *others = arguments
    numbers = [abs(other) for other in others if isinstance(other, int)]
    match name:
        case "replace" if len(others) > 1:
            return weight(subject) + str(subject).count(str(others[0])) * weight(others[1])
        case "join":
            items, glue = (others[0], subject) if isinstance(subject, str) else (subject, others)
            count = len(items) if isinstance(items, Sized) else 1
            return weight(items) + count * weight(glue)
        case "indent" | "tojson":
            width = max([1, *numbers, *(len(other) for other in others if isinstance(other, str))])
            lines = subject.count("\n") + 1 if isinstance(subject, str) else weight(subject) // ITEM
            return weight(subject) + lines * width
        case "format" if isinstance(subject, str):
            fields = subject.count("{") + subject.count("%")
            widths = [int(digits) for digits in re.findall(r"\d{1,18}", subject)]
            return len(subject) + fields * (weight(others) + max([0, *widths, *numbers]))
        case "center" | "ljust" | "rjust" | "zfill" | "batch" | "slice":
            return weight(subject) + ITEM * max([0, *numbers])
        case "split" | "rsplit" | "splitlines" | "list" if isinstance(subject, str):
            return len(subject) * 2
        case "append" | "extend" | "insert" | "update" | "setdefault":
            return weight(others)
        case _ if isinstance(subject, Mapping) and name in ("get", "items", "keys", "values"):
            return 0
        case "startswith" | "endswith" | "find" | "rfind" | "count" | "index" | "pop":
            return 0
    return weight(subject)
