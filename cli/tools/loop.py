"""One turn of a chat: ask the model, run its calls, and ask again until it answers."""

import shlex
from collections.abc import Callable

from msgspec import structs

from fireside.cli.terminal import calls
from fireside.cli.terminal.output import warn
from fireside.cli.tools.approvals import name_to_approve
from fireside.cli.tools.toolbox import Toolbox
from fireside.runtime.core.errors import FiresideError
from fireside.templates.conversation import Call, Message
from fireside.templates.reply import Reply

# A result gets as many bytes as the context has free tokens, less a quarter, within these bounds.
LEAST_BYTES, MOST_BYTES = 400, 100_000
DECLINED = "The user did not allow this call."
STOPPED = "The user stopped this call, or ended the turn before it ran."


class TooManySteps(FiresideError):
    """The model is still calling tools."""


def take_turn(
    messages: list[Message], ask: Callable[[], Reply], toolbox: Toolbox, ctx: int
) -> Reply:
    """Add the model's replies and the tools' results to `messages`, and return the last reply.

    However this ends, each call has a result and the last message is the model's, with no call in
    it. Many templates render nothing else.
    """
    try:
        steps = 0
        while True:
            toolbox.refresh()
            reply = ask()
            # A reply that was cut short may hold half a call.
            if not (reply.done and reply.done.finish == "tool_calls" and reply.message.calls):
                if reply.done or reply.message.text:
                    messages.append(structs.replace(reply.message, calls=[]))
                return reply
            if steps == toolbox.max_steps:
                raise TooManySteps(
                    f"the model has not answered after {steps} step{'s' * (steps > 1)} with tools",
                    "raise --max-steps, or ask for less at once",
                )
            steps += 1
            free = ctx - reply.done.usage.prompt_tokens - reply.done.usage.completion_tokens
            room = min(max(free * 3 // 4 // len(reply.message.calls), LEAST_BYTES), MOST_BYTES)
            _run_calls(reply.message, messages, toolbox, room)
    finally:
        if messages[-1].role == "tool":
            messages.append(Message("assistant"))


def _run_calls(reply: Message, messages: list[Message], toolbox: Toolbox, room: int) -> None:
    results: list[str] = []
    try:
        for call in reply.calls:
            results.append(_result(call, toolbox, room))
    finally:
        results += [STOPPED] * (len(reply.calls) - len(results))
        messages.append(reply)
        messages += [
            Message("tool", [result], call_id=call.id, name=call.name)
            for call, result in zip(reply.calls, results, strict=True)
        ]


def _result(call: Call, toolbox: Toolbox, room: int) -> str:
    calls.show_call(call)
    try:
        arguments = toolbox.arguments(call)
    except FiresideError as error:
        return _shown(str(error), True, room)
    if not _is_allowed(call.name, toolbox):
        return _shown(DECLINED, False, room)
    try:
        text, failed = toolbox.run(call.name, arguments)
    except FiresideError as error:
        text, failed = str(error), True
    return _shown(text, failed, room)


def _is_allowed(name: str, toolbox: Toolbox) -> bool:
    if toolbox.is_approved(name):
        return True
    from fireside.cli.terminal.question import ask

    choice = ask(f"  Run {name}?", ["yes", "no", "always"])
    if choice is None:
        clear_name = name_to_approve(toolbox.offered[name], list(toolbox.offered.values()))
        raise FiresideError(
            f"the model called {name}, and there is no terminal to ask whether it may run",
            f"allow it with --approve {shlex.quote(clear_name)}, or every tool with --approve all",
        )
    if choice == "always":
        toolbox.approve_always(name)
    return choice != "no"


def _shown(text: str, failed: bool, room: int) -> str:
    """Show a result, and return it as the model gets it."""
    if failed and not text.lower().startswith("error"):
        text = f"Error: {text}"
    text = text if text.strip() else "(no output)"
    data = text.encode(errors="replace")
    kept = data[:room].decode(errors="ignore")
    calls.show_result(kept)
    if len(data) <= room:
        return kept
    warn(f"the model gets the first {room:,} of this result's {len(data):,} bytes")
    return f"{kept}\n[cut: {len(data) - room:,} more bytes]"
