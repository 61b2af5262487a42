"""A reply as plain text: the answer on stdout, and progress, notices and thoughts on stderr."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from fireside.cli.terminal import progress
from fireside.cli.terminal.output import show_notice
from fireside.runtime.core.status import ModelStatus
from fireside.runtime.core.text import printable
from fireside.templates.events import Event, Notice, Progress, Text, Thinking, Usage

Item = TypeVar("Item")


def report_progress(events: Iterable[Item], show_thinking: bool = False) -> Iterator[Item]:
    """Pass the events on, with progress, notices and perhaps the thought going to stderr."""
    in_thought, started_at = False, time.perf_counter()
    try:
        for event in events:
            if isinstance(event, Progress):
                if time.perf_counter() - started_at > progress.SHOW_DELAY_S:
                    progress.show(progress.STAGE_LABELS[event.stage], event.fraction, 1)
                continue
            progress.clear()
            if show_thinking and isinstance(event, Thinking):
                print(printable(event.text), end="", file=sys.stderr, flush=True)
                in_thought = True
            elif in_thought:
                print(file=sys.stderr)
                in_thought = False
            if isinstance(event, Notice):
                show_notice(event)
            yield event
    finally:
        progress.clear()


def wait_for_model(events: Iterable[object]) -> ModelStatus:
    """Show a load's progress and notices, and return the model's status once it comes."""
    return next(event for event in report_progress(events) if isinstance(event, ModelStatus))


def print_text(events: Iterable[Event]) -> None:
    """Print the answer as it streams, and end its last line however the stream ends."""
    last = "\n"
    try:
        for event in events:
            if isinstance(event, Text) and (text := printable(event.text)):
                print(text, end="", flush=True)
                last = text
    finally:
        if not last.endswith("\n"):
            print(flush=True)


def format_stats(usage: Usage) -> str:
    return (
        f"prompt: {usage.prompt_tokens:,} tokens ({usage.cached_tokens:,} cached)"
        f" at {usage.prompt_speed:,.1f} tok/s\n"
        f"reply: {usage.completion_tokens:,} tokens ({usage.thinking_tokens:,} thinking)"
        f" at {usage.completion_speed:,.1f} tok/s"
    )
