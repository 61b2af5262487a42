"""`truncation: "auto"`: a conversation that is too long loses its oldest turns."""

from collections.abc import Iterator

from msgspec import structs

from fireside.runtime.core.requests import ChatRequest
from fireside.templates.conversation import Conversation


def truncated_requests(chat: ChatRequest) -> Iterator[ChatRequest]:
    """Yield the request with about half of its turns, then a quarter, down to the last alone.

    A turn starts at a user's message, so no call loses its result. System messages all stay.
    """
    assert isinstance(chat.input, Conversation)
    messages = chat.input.messages
    starts = [index for index, message in enumerate(messages) if message.role == "user"]
    kept = len(starts)
    while kept := kept // 2:
        # Rounded, so that later requests are cut at the same place and find their prompt cached.
        step = 2 ** max(kept.bit_length() - 2, 0)
        dropped = (len(starts) - kept) // step * step
        cut = starts[dropped]
        rest = [message for message in messages[:cut] if message.role == "system"] + messages[cut:]
        warning = f"the first {dropped:,} of {len(starts):,} turns were left out to fit the context"
        yield structs.replace(
            chat,
            input=structs.replace(chat.input, messages=rest),
            warnings=[*chat.warnings, warning],
        )
