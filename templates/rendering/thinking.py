"""Turns thinking on or off, and opens or closes the thinking block at the end of a prompt."""

import re
from typing import Any

from fireside.templates.conversation import EFFORTS, Conversation
from fireside.templates.prompt import ThinkingConfig
from fireside.templates.rendering.probe import Probe

# Thinking tags are looked for in this many characters at the end of a prompt.
SUFFIX_CHARS = 256


def thinking_variables(probe: Probe, conversation: Conversation) -> dict[str, Any]:
    """The template variables that set thinking and its effort, in every template's spelling."""
    think, effort = conversation.thinking_enabled, conversation.effort
    if think is None and not probe.needs_thinking_switch:
        return {}
    think = think is not False
    variables: dict[str, Any] = {"enable_thinking": think, "thinking": think}
    if probe.styles:
        variables |= probe.styles[0].on_variables if think else probe.styles[0].off_variables
    if think and effort in EFFORTS and probe.efforts:
        nearest = _nearest_effort(probe, effort)
        variables |= {"reasoning_effort": nearest, "thinking_effort": nearest}
    return variables


def apply_thinking(
    probe: Probe, text: str, conversation: Conversation, *, has_prefill: bool, may_call: bool
) -> tuple[str, ThinkingConfig]:
    """End the prompt inside a thinking block if thinking is on, or after one if it is off.

    Returns the new prompt text, and what the engine must know about the block.
    """
    think = False if has_prefill else conversation.thinking_enabled
    allowed = think is not False
    # After a tool result, the turn has already had its thinking block. Forced to think again,
    # Granite answers inside the block, and then repeats its call.
    if think and probe.thinks and conversation.messages[-1].role != "tool":
        text = _open_block(probe, text)
    ending = text[-SUFFIX_CHARS:].rstrip()
    open_styles = [style for style in probe.styles if ending.endswith(style.opener)]
    style = (open_styles or probe.styles)[0]
    after_closer = probe.spacing.after_closer
    if style.next_message or style.answer_opener:
        # Forcing the answer's opener would rule out a tool call.
        after_closer = style.next_message if may_call else style.next_message + style.answer_opener
    if open_styles and not allowed:
        text = text.rstrip() + probe.spacing.empty + style.closer + after_closer
    elif not open_styles:
        closed = ending.endswith(style.closer)
        if closed:
            text += style.next_message
        # Where the answer has an opener, writing it is the surest way to turn thinking off.
        if (closed or style.next_message) and not allowed and not may_call:
            text += style.answer_opener
    trailing_space = text[len(text.rstrip()) :] if open_styles else ""
    return text, ThinkingConfig(
        style,
        after_closer,
        before_closer=probe.spacing.before_closer,
        empty_spacing=probe.spacing.empty.removeprefix(trailing_space),
        open=bool(open_styles) and allowed,
        allowed=allowed,
        call_format=probe.caps.call_format if may_call else None,
        effort=_effort_to_enforce(probe, conversation),
    )


def _nearest_effort(probe: Probe, effort: str) -> str:
    """The nearest effort that the template accepts, or the higher one in a tie."""
    target = EFFORTS.index(effort) + 0.1
    return min(probe.efforts, key=lambda level: abs(EFFORTS.index(level) - target))


def _effort_to_enforce(probe: Probe, conversation: Conversation) -> str | None:
    """The request's effort, if the template ignores it or renders it just as it does `high`."""
    effort = conversation.effort or conversation.variables.get("reasoning_effort")
    if effort not in EFFORTS:
        return None
    if not probe.efforts:
        return effort
    prompt, at_high = (probe.efforts[_nearest_effort(probe, each)] for each in (effort, "high"))
    return effort if prompt == at_high else None


def _open_block(probe: Probe, text: str) -> str:
    """Make the prompt end inside a thinking block.

    Some templates drop their instruction to think when there is a system prompt or a tool, and
    models stop thinking once their earlier turns show none.
    """
    start, ending = text[:-SUFFIX_CHARS], text[-SUFFIX_CHARS:]
    # Pad the block's start as its end is padded. Left alone, the model would write an empty block.
    spacing = probe.spacing.before_closer
    for style in probe.styles:
        opener, closer = re.escape(style.opener), re.escape(style.closer)
        if empty := re.search(rf"({opener})\s*{closer}\s*$", ending):
            return start + ending[: empty.end(1)] + spacing
        if ending.rstrip().endswith(style.opener):
            return text
        if ending.rstrip().endswith(style.closer):
            # Where a reply is made of messages, the closer ends the user's message too.
            return text + style.next_message + style.opener if style.next_message else text
    return text + probe.spacing.before_opener + probe.styles[0].opener + spacing
