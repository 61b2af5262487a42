"""Run the tool calls of one reply: check each, get it approved, and fit its result in context."""

from fireside.cli.tools.approvals import name_to_approve
from fireside.cli.tools.toolset import Toolset
from fireside.cli.turn.frontend import Frontend
from fireside.runtime.core import system
from fireside.runtime.core.errors import FiresideError
from fireside.templates.conversation import Call, Message

MIN_RESULT_BYTES, MAX_RESULT_BYTES = 400, 100_000
DECLINED = "The user did not allow this call."
STOPPED = "The user stopped this call, or ended the turn before it ran."


def run_calls(
    reply: Message, messages: list[Message], toolset: Toolset, frontend: Frontend, free_tokens: int
) -> None:
    """Add the reply and a result for each of its calls to `messages`, however this ends."""
    # The results share three quarters of the free context. At worst, a token is one byte.
    share_bytes = free_tokens * 3 // 4 // len(reply.calls)
    max_bytes = min(max(share_bytes, MIN_RESULT_BYTES), MAX_RESULT_BYTES)
    results: list[str] = []
    try:
        for call in reply.calls:
            frontend.show_call(call)
            text = _run_call(call, toolset, frontend)
            results.append(_truncate_and_show(text, max_bytes, frontend))
    finally:
        results += [STOPPED] * (len(reply.calls) - len(results))
        messages.append(reply)
        messages += [
            Message("tool", [result], call_id=call.id, name=call.name)
            for call, result in zip(reply.calls, results, strict=True)
        ]


def _run_call(call: Call, toolset: Toolset, frontend: Frontend) -> str:
    """Return the call's result. A failure is a result too, for the model to read."""
    try:
        arguments = toolset.parse_arguments(call)
    except FiresideError as error:
        return _as_error(str(error))
    if not _get_approval(call.name, toolset, frontend):
        return DECLINED
    try:
        text, failed = toolset.run(call.name, arguments)
    except FiresideError as error:
        return _as_error(str(error))
    if failed:
        return _as_error(text)
    return text if text.strip() else "(no output)"


def _as_error(text: str) -> str:
    return text if text.lower().startswith("error") else f"Error: {text}"


def _get_approval(name: str, toolset: Toolset, frontend: Frontend) -> bool:
    if toolset.is_approved(name):
        return True
    choice = frontend.ask_approval(name)
    if choice is None:
        flag_value = name_to_approve(toolset.offered[name], list(toolset.offered.values()))
        raise FiresideError(
            f"the model called {name}, and there is no terminal to ask whether it may run",
            f"allow it with --approve {system.quote(flag_value)}, or every tool with --approve all",
        )
    if choice == "always":
        toolset.approve_always(name)
    return choice in ("yes", "always")


def _truncate_and_show(text: str, max_bytes: int, frontend: Frontend) -> str:
    """Show a result, and return it as the model gets it."""
    data = text.encode(errors="replace")
    kept = data[:max_bytes].decode(errors="ignore")
    frontend.show_result(kept)
    if len(data) <= max_bytes:
        return kept
    frontend.warn(f"the model gets the first {max_bytes:,} of this result's {len(data):,} bytes")
    return f"{kept}\n[cut: {len(data) - max_bytes:,} more bytes]"
