"""Tells the model what its reply must be like, in words added to the conversation."""

import json

from msgspec.structs import replace

from fireside.templates.conversation import Conversation, Message
from fireside.templates.prompt import Grammar

# For tool_choice none. Leaving the tools out would lose the cached prefix, and a model that is only
# denied a call's first token writes the rest of the call anyway.
NO_CALLS = "\nReply in plain text, without calling a function."
# After a thought, SmolLM3 takes a result for a request, and calls again or writes more JSON.
# Without a thought it does better untold.
AFTER_RESULTS = (
    "\nThat is the result of your call. Call again only for something that is still missing."
    " Otherwise, answer in plain text."
)
# A longer schema or list of choices would crowd the question out of the context.
MAX_SHOWN_CHARS = 8000


def instructed(
    turns: list[Message], conversation: Conversation, answer: Grammar | None
) -> list[Message]:
    """`turns` with the instructions at their end, so that what comes before stays cached."""
    turns = turns[:]
    asked = [n for n, turn in enumerate(turns) if turn.role == "user"]
    answers = conversation.tool_choice != "required" and conversation.tool_name is None
    if answer and asked and answers and (shape := _shape(answer)):
        # On the question and not a tool's result, so that every step of a tool loop has it alike.
        turns[asked[-1]] = _with(turns[asked[-1]], shape)
    if conversation.tools and conversation.tool_choice == "none":
        # In a turn of its own, it would make some templates drop earlier thoughts.
        last = Message("user") if turns[-1].role == "assistant" else turns.pop()
        turns.append(_with(last, NO_CALLS))
    return turns


def _with(message: Message, text: str) -> Message:
    return replace(message, content=[*message.content, text])


def _shape(answer: Grammar) -> str:
    """A grammar only rules tokens out. Untold, a model picks among tokens that it never meant."""
    is_short = len(answer.source) <= MAX_SHOWN_CHARS
    if answer.kind == "schema":
        fitting = f" that fits this schema: {answer.source}" if is_short else "."
        return f"\nGive the answer as JSON{fitting}"
    if answer.kind == "choices" and is_short:
        choices = json.loads(answer.source)
        separator = "\n" if any("," in choice for choice in choices) else ", "
        return f"\nAnswer with exactly one of these, and nothing else:\n{separator.join(choices)}"
    return ""
