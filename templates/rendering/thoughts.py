"""Switches a model's thinking, and opens or closes its thought at the end of a prompt."""

import re
from typing import Any

from fireside.templates.conversation import EFFORTS, Conversation
from fireside.templates.prompt import Thought
from fireside.templates.rendering.probe import Probe

# A thought's markers are looked for in this many characters at the end of a prompt.
ENDING_CHARS = 256


def switches(probe: Probe, conversation: Conversation) -> dict[str, Any]:
    """The variables by which any template may be told how much to think."""
    think, effort = conversation.wants_thought, conversation.effort
    if think is None and not probe.needs_switch:
        return {}
    think = think is not False
    variables: dict[str, Any] = {"enable_thinking": think, "thinking": think}
    if probe.styles:
        variables |= probe.styles[0].on if think else probe.styles[0].off
    if think and effort in EFFORTS and probe.efforts:
        nearest = _nearest_effort(probe, effort)
        variables |= {"reasoning_effort": nearest, "thinking_effort": nearest}
    return variables


def place_thought(
    probe: Probe, text: str, conversation: Conversation, *, begun: bool, calls: bool
) -> tuple[str, Thought]:
    """The prompt, ending inside a thought that was asked for or after one that is not allowed.

    `begun`: the client has written the start of the answer. `calls`: the reply may make some.
    """
    think = False if begun else conversation.wants_thought
    allowed = think is not False
    # After a tool's result the turn has had its thought. Made to think again, Granite answers in
    # the thought, and then repeats its call.
    if think and probe.thinks and conversation.messages[-1].role != "tool":
        text = _opened(probe, text)
    ending = text[-ENDING_CHARS:].rstrip()
    opened = [style for style in probe.styles if ending.endswith(style.opener)]
    style = (opened or probe.styles)[0]
    bridge = probe.spacing.after_closer
    if style.resume or style.answer:
        # The answer's own marker would rule a call out.
        bridge = style.resume if calls else style.resume + style.answer
    if opened and not allowed:
        text = text.rstrip() + probe.spacing.empty + style.closer + bridge
    elif not opened:
        closed = ending.endswith(style.closer)
        text += style.resume if closed else ""
        # Where the answer has a marker of its own, writing it is the surest switch.
        text += style.answer if (closed or style.resume) and not (allowed or calls) else ""
    return text, Thought(
        style,
        bridge,
        before_closer=probe.spacing.before_closer,
        when_empty=probe.spacing.empty.removeprefix(text[len(text.rstrip()) :] if opened else ""),
        open=bool(opened) and allowed,
        allowed=allowed,
        calls=probe.habits.form if calls else None,
        effort=_effort_to_enforce(probe, conversation),
    )


def _nearest_effort(probe: Probe, effort: str) -> str:
    """Templates refuse levels that they lack. The nearest is taken, the higher in a tie."""
    wanted = EFFORTS.index(effort) + 0.1
    return min(probe.efforts, key=lambda level: abs(EFFORTS.index(level) - wanted))


def _effort_to_enforce(probe: Probe, conversation: Conversation) -> str | None:
    """The effort, unless the template tells the model of it: it may treat it just as `high`."""
    effort = conversation.effort or conversation.variables.get("reasoning_effort")
    if effort not in EFFORTS:
        return None
    if not probe.efforts:
        return effort
    prompt, at_high = (probe.efforts[_nearest_effort(probe, each)] for each in (effort, "high"))
    return effort if prompt == at_high else None


def _opened(probe: Probe, text: str) -> str:
    """The prompt with its thought open.

    Some templates drop their instruction to think when there is a system prompt or a tool, and
    models stop thinking once their earlier turns show no thought.
    """
    start, ending = text[:-ENDING_CHARS], text[-ENDING_CHARS:]
    # A thought starts as it ends. Left to itself, the model would space it as an empty one.
    spacing = probe.spacing.before_closer
    for style in probe.styles:
        opener, closer = re.escape(style.opener), re.escape(style.closer)
        if empty := re.search(rf"({opener})\s*{closer}\s*$", ending):
            return start + ending[: empty.end(1)] + spacing
        if ending.rstrip().endswith(style.opener):
            return text
        if ending.rstrip().endswith(style.closer):
            # Where a reply is made of messages, the closer ends the user's message too.
            return text + style.resume + style.opener if style.resume else text
    return text + probe.spacing.before_opener + probe.styles[0].opener + spacing
