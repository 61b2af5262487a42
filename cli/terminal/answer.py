"""A reply as scripts get it: the bare answer, its first code block, or one JSON object."""

import re
import sys
from collections.abc import Iterable, Iterator

from fireside.cli.output import printable, status_line, tell
from fireside.runtime.errors import FiresideError
from fireside.runtime.request import ChatRequest
from fireside.runtime.status import ModelStatus
from fireside.templates.events import Event, Notice, Progress, Text, Thinking, Usage
from fireside.templates.reply import Reply

STAGES = {"load": "loading the model", "prompt": "reading the prompt"}
FENCE = re.compile(r"( *)(`{3,}(?=[^`]*$)|~{3,})(.*)")


def narrated(events: Iterable[Event | ModelStatus], show_thinking: bool) -> Iterator[Event]:
    """Pass the events on, with progress, notices and perhaps the thought going to stderr."""
    in_thought = False
    try:
        for event in events:
            if isinstance(event, ModelStatus):
                continue
            if isinstance(event, Progress):
                status_line(f"{STAGES[event.stage]}: {event.fraction:.0%}")
                continue
            status_line("")
            if show_thinking and isinstance(event, Thinking):
                print(printable(event.text), end="", file=sys.stderr, flush=True)
                in_thought = True
            elif in_thought:
                print(file=sys.stderr)
                in_thought = False
            if isinstance(event, Notice):
                tell(event)
            yield event
    finally:
        status_line("")


def printed(events: Iterable[Event]) -> Iterator[Event]:
    """Pass the events on, with the answer going to stdout as it comes."""
    last = "\n"
    try:
        for event in events:
            if isinstance(event, Text) and (text := printable(event.text)):
                print(text, end="", flush=True)
                last = text
            yield event
    finally:
        if not last.endswith("\n"):
            print(flush=True)


def first_code_block(text: str) -> str | None:
    """The inside of the first fenced block. One that is never closed runs to the end."""
    lines = iter(text.split("\n"))
    opening = next(filter(None, map(FENCE.match, lines)), None)
    if opening is None:
        return None
    indent, fence, _ = opening.groups()
    code = []
    for line in lines:
        closing = FENCE.match(line)
        # Four more spaces make a fence part of the code, as in a docstring.
        bare = closing and not closing[3].strip() and len(closing[1]) < len(indent) + 4
        if closing and bare and closing[2].startswith(fence):
            break
        code.append(line.removeprefix(indent))
    return "\n".join(code)


def as_json(reply: Reply, answer: str) -> dict[str, object]:
    assert reply.done
    usage = reply.done.usage
    return {
        "answer": answer,
        "thinking": reply.message.thinking,
        "finish_reason": reply.done.finish,
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "completion_tokens": usage.completion_tokens,
            "thinking_tokens": usage.thinking_tokens,
        },
    }


def stats(usage: Usage) -> str:
    return (
        f"prompt: {usage.prompt_tokens:,} tokens ({usage.cached_tokens:,} cached)"
        f" at {usage.prompt_speed:,.1f} tok/s\n"
        f"reply: {usage.completion_tokens:,} tokens ({usage.thinking_tokens:,} thinking)"
        f" at {usage.completion_speed:,.1f} tok/s"
    )


def cut_short(reply: Reply, request: ChatRequest) -> FiresideError | None:
    """Why the reply is not whole, if it is not."""
    assert reply.done
    if reply.done.stop is not None and request.grammar:
        return FiresideError(f"the answer was cut at --stop {reply.done.stop!r}", "drop --stop")
    if reply.done.finish != "length":
        return None
    tokens = reply.done.usage.completion_tokens
    if request.max_tokens is not None and tokens >= request.max_tokens:
        limit, hint = f"--max-tokens {request.max_tokens} was reached", "raise it"
    else:
        limit, hint = f"the context filled up after {tokens:,} tokens", "raise --ctx"
    if reply.message.thinking and not reply.message.text:
        return FiresideError(
            f"there is no answer, because the model was still thinking when {limit}",
            f"{hint}, or pass --think-budget N or --no-think",
        )
    return FiresideError(f"the reply is cut short, because {limit}", hint)
