"""Limits the time and memory of a chat template, which is untrusted code.

Each operation is sized before it runs, inside the server's process. That stops a runaway template,
but does not isolate it as a separate process would.
"""

import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

MAX_SOURCE_CHARS = 256 * 1024
MAX_SECONDS = 5.0
# Limits on any one text, including the prompt, and on all the text that one rendering creates.
MAX_TEXT_CHARS = 64 * 1024 * 1024
MAX_TOTAL_CHARS = 512 * 1024 * 1024
MAX_INT_BITS = 4096
# How many characters an item of a list or dict counts as, beyond its own text.
CHARS_PER_ITEM = 16


class BudgetExceededError(Exception):
    pass


class Budget:
    """What one rendering has used. Time is the thread's CPU time, whatever the machine's load."""

    def __init__(self) -> None:
        self.deadline = time.thread_time() + MAX_SECONDS
        self.steps = 0
        self.total_chars = 0

    def step(self) -> None:
        self.steps += 1
        if self.steps % 32 == 0 and time.thread_time() > self.deadline:
            raise BudgetExceededError(f"it ran for more than {MAX_SECONDS:g} seconds")

    def charge(self, size: int) -> None:
        """Account for a value of `size` characters, before it is made."""
        self.step()
        self.total_chars += size
        if size > MAX_TEXT_CHARS:
            raise BudgetExceededError(f"it made a text of more than {MAX_TEXT_CHARS:,} characters")
        if self.total_chars > MAX_TOTAL_CHARS:
            raise BudgetExceededError(f"it made more than {MAX_TOTAL_CHARS:,} characters in all")


budget: ContextVar[Budget] = ContextVar("budget")


@contextmanager
def enforce_limits() -> Iterator[None]:
    """Run under a fresh budget, unless one is running already."""
    token = budget.set(budget.get(Budget()))
    try:
        yield
    finally:
        budget.reset(token)


def metered_loop(items: Iterable[Any]) -> Iterator[Any]:
    step = budget.get().step
    for item in items:
        step()
        yield item


def text_size(value: Any) -> int:
    """Estimate how many characters a value prints as. Counting stops at the limit."""
    if isinstance(value, str):
        return len(value)
    total, pending = 0, [value]
    while pending and total <= MAX_TEXT_CHARS:
        item = pending.pop()
        if isinstance(item, str):
            total += len(item)
        elif isinstance(item, list | tuple | dict | range):
            total += CHARS_PER_ITEM * len(item)
            pending += [*item, *item.values()] if isinstance(item, dict) else item
    return total


def operation_size(operator: str, left: Any, right: Any) -> int:
    """How large the result of `left operator right` can be."""
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length()
        if (bits * right if operator == "**" else bits + right.bit_length()) > MAX_INT_BITS:
            raise BudgetExceededError(f"it made a number of more than {MAX_INT_BITS:,} bits")
        return 0
    if operator == "+" and isinstance(left, Sized) and isinstance(right, Sized):
        return (len(left) + len(right)) * (1 if isinstance(left, str) else CHARS_PER_ITEM)
    if operator == "*":
        count, repeated = (left, right) if isinstance(left, int) else (right, left)
        return max(0, count) * text_size(repeated) if isinstance(count, int) else 0
    if operator == "%" and isinstance(left, str):
        return call_size("format", [left, *(right if isinstance(right, tuple) else [right])])
    return 0


def call_size(name: str, arguments: list[Any]) -> int:
    """How large the result of a filter or method can be. The first argument is its subject."""
    subject, *others = arguments
    numbers = [abs(other) for other in others if isinstance(other, int)]
    match name:
        case "replace" if len(others) > 1:
            return text_size(subject) + str(subject).count(str(others[0])) * text_size(others[1])
        case "join":
            items, separator = (
                (others[0], subject) if isinstance(subject, str) else (subject, others)
            )
            count = len(items) if isinstance(items, Sized) else 1
            return text_size(items) + count * text_size(separator)
        case "indent" | "tojson":
            width = max([1, *numbers, *(len(other) for other in others if isinstance(other, str))])
            lines = (
                subject.count("\n") + 1
                if isinstance(subject, str)
                else text_size(subject) // CHARS_PER_ITEM
            )
            return text_size(subject) + lines * width
        case "format" if isinstance(subject, str):
            fields = subject.count("{") + subject.count("%")
            widths = [int(digits) for digits in re.findall(r"\d{1,18}", subject)]
            return len(subject) + fields * (text_size(others) + max([0, *widths, *numbers]))
        case "center" | "ljust" | "rjust" | "zfill" | "batch" | "slice":
            return text_size(subject) + CHARS_PER_ITEM * max([0, *numbers])
        case "split" | "rsplit" | "splitlines" | "list" if isinstance(subject, str):
            return len(subject) * 2
        case "append" | "extend" | "insert" | "update" | "setdefault":
            return text_size(others)
        case _ if isinstance(subject, Mapping) and name in ("get", "items", "keys", "values"):
            return 0
        case "startswith" | "endswith" | "find" | "rfind" | "count" | "index" | "pop":
            return 0
    return text_size(subject)
