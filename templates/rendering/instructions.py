"""Adds instructions about the reply's format to the end of a conversation."""

import json

from msgspec.structs import replace

from fireside.templates.conversation import Conversation, Message
from fireside.templates.prompt import Grammar

# For tool_choice none. Leaving the tools out would lose the cached prefix, and a model that is only
# denied a call's first token writes the rest of the call anyway.
NO_CALLS_INSTRUCTION = "\nReply in plain text, without calling a function."
# With thinking on, SmolLM3 mistakes a tool result for a request, and calls again or writes more
# JSON. With thinking off it does better without this instruction.
AFTER_RESULTS_INSTRUCTION = (
    "\nThat is the result of your call. Call again only for something that is still missing."
    " Otherwise, answer in plain text."
)
# A longer schema or list of choices would crowd the question out of the context.
MAX_SCHEMA_CHARS = 8000


def add_instructions(
    turns: list[Message], conversation: Conversation, answer: Grammar | None
) -> list[Message]:
    """Append the instructions at the end of `turns`, so that the earlier prefix stays cached."""
    turns = turns[:]
    user_indexes = [n for n, turn in enumerate(turns) if turn.role == "user"]
    may_answer = conversation.tool_choice != "required" and conversation.tool_name is None
    if answer and user_indexes and may_answer and (instruction := _format_instruction(answer)):
        # Append to the user's message, not to a tool result, so that every step of a tool loop has
        # the same prefix.
        turns[user_indexes[-1]] = _append_text(turns[user_indexes[-1]], instruction)
    if conversation.tools and conversation.tool_choice == "none":
        # As a separate user turn, this would make some templates drop earlier thinking blocks.
        last = Message("user") if turns[-1].role == "assistant" else turns.pop()
        turns.append(_append_text(last, NO_CALLS_INSTRUCTION))
    return turns


def _append_text(message: Message, text: str) -> Message:
    return replace(message, content=[*message.content, text])


def _format_instruction(answer: Grammar) -> str:
    """Describe the grammar in words. Masking alone forces tokens that the model never planned."""
    is_short = len(answer.source) <= MAX_SCHEMA_CHARS
    if answer.kind == "schema":
        detail = f" that fits this schema: {answer.source}" if is_short else "."
        return f"\nGive the answer as JSON{detail}"
    if answer.kind == "choices" and is_short:
        choices = json.loads(answer.source)
        separator = "\n" if any("," in choice for choice in choices) else ", "
        return f"\nAnswer with exactly one of these, and nothing else:\n{separator.join(choices)}"
    return ""
