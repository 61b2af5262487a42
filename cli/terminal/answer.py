"""A reply as scripts get it: the bare answer, its first code block, or one JSON object."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from fireside.cli.fences import code_blocks, first_code_block
from fireside.cli.terminal import progress
from fireside.cli.terminal.output import note, tell
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.requests import ChatRequest
from fireside.runtime.core.status import ModelStatus
from fireside.runtime.core.text import printable
from fireside.templates.events import Event, Notice, Progress, Text, Thinking, Usage
from fireside.templates.reply import Reply, fold

# By `ThinkingCut`.
CUT_REASONS = {
    "budget": "at its budget of tokens",
    "time": "at its time limit",
    "effort": "at its effort's limit",
    "confident": "once the model was sure of its answer",
    "loop": "because it went round in a loop",
    "max_tokens": "to leave the answer room under the limit of tokens",
    "context": "to leave the answer room in the context",
    "user": "as you asked",
}

Item = TypeVar("Item")


def narrated(events: Iterable[Item], show_thinking: bool = False) -> Iterator[Item]:
    """Pass the events on, with progress, notices and perhaps the thought going to stderr."""
    in_thought, began = False, time.monotonic()
    try:
        for event in events:
            if isinstance(event, Progress):
                if time.monotonic() - began > progress.PATIENCE_SECONDS:
                    progress.show(progress.STAGES[event.stage], event.fraction, 1)
                continue
            progress.clear()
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
        progress.clear()


def whole(events: Iterable[Event | ModelStatus]) -> Reply:
    """The reply that a stream from the server adds up to."""
    return fold(event for event in events if not isinstance(event, ModelStatus))


def printed(events: Iterable[Item]) -> Iterator[Item]:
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


def as_json(reply: Reply, answer: str) -> dict[str, object]:
    done = reply.done
    assert done
    usage = done.usage
    return {
        "answer": answer,
        **({} if done.probability is None else {"probability": round(done.probability, 4)}),
        "thinking": reply.message.thinking,
        **({"thinking_cut": done.thinking_cut} if done.thinking_cut else {}),
        "finish_reason": done.finish,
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


def tell_thinking_cut(reply: Reply) -> None:
    if reply.done and (reason := reply.done.thinking_cut):
        ended = "the thought was ended" if reply.message.thinking else "thinking was skipped"
        note(f"{ended} {CUT_REASONS[reason]}")


def _is_empty(reply: Reply) -> bool:
    """Whether the reply has neither text nor a whole call."""
    has_call = reply.done is not None and reply.done.finish == "tool_calls"
    return not has_call and not reply.message.text.strip()


def _is_useless_if_cut(reply: Reply, request: ChatRequest) -> bool:
    """Part of a shaped answer cannot be used, and nor can none."""
    return request.grammar is not None or _is_empty(reply)


def _reached_max_tokens(reply: Reply, request: ChatRequest) -> bool:
    assert reply.done
    limit = request.max_tokens
    return limit is not None and reply.done.usage.completion_tokens >= limit


def failure(reply: Reply, request: ChatRequest, extract: bool) -> FiresideError | None:
    """Why a script must not use the reply. Plain text that --max-tokens cut is as it was asked."""
    problem = cut_short(reply, request)
    if problem and (_is_useless_if_cut(reply, request) or not _reached_max_tokens(reply, request)):
        return problem
    if extract and problem:
        return problem
    if extract and first_code_block(reply.message.text) is None:
        return FiresideError("the reply has no code block that is whole", "ask for one, or drop -x")
    stop = reply.done and reply.done.stop
    if extract and stop and next(code_blocks(reply.message.text)).missing_fences:
        return FiresideError(f"the code was cut at --stop {stop!r}", "drop --stop")
    return None


def cut_short(reply: Reply, request: ChatRequest, in_chat: bool = False) -> FiresideError | None:
    """Why the reply is not whole, if it is not. `in_chat` advises slash commands, and not flags."""
    assert reply.done
    if reply.done.stop is not None and _is_useless_if_cut(reply, request):
        return FiresideError(f"the answer was cut at --stop {reply.done.stop!r}", "drop --stop")
    again = "/retry asks again" if in_chat else "ask again, or reword the prompt"
    if _is_empty(reply) and reply.done.finish == "stop":
        return FiresideError("the model ended its turn without an answer", again)
    if reply.done.schema_violation:
        return FiresideError(reply.done.schema_violation, again)
    if reply.done.finish != "length":
        return None
    tokens = reply.done.usage.completion_tokens
    if _reached_max_tokens(reply, request):
        limit = f"it reached the limit of {request.max_tokens:,} tokens"
        hint = f"raise it with {setting('max_tokens', in_chat)}"
    else:
        limit = f"the context filled up after {tokens:,} tokens"
        hint = f"raise it with {setting('ctx', in_chat)}"
    outcome = "there is no answer" if _is_empty(reply) else "the reply is cut short"
    return FiresideError(f"{outcome}, because {limit}", hint)


def setting(name: str, in_chat: bool) -> str:
    """How the user gives a setting a number: in an interactive chat, or on the command line."""
    return f"/set {name} N" if in_chat else f"--{name.replace('_', '-')} N"
