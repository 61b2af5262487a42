"""Which of a chat's turns the model is sent, when it cannot take them all.

Turns are counted from the newest back, so the work grows with the context and not with the chat.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from fireside.cli import client
from fireside.cli.history.chats import Chat
from fireside.cli.terminal.answer import setting
from fireside.runtime.core.errors import ContextOverflow, FiresideError, InvalidRequest
from fireside.runtime.core.requests import ChatRequest
from fireside.templates.conversation import Conversation


class Window(Struct, frozen=True):
    """The part of a chat that the model is sent."""

    tokens: int
    ctx: int
    turns_left_out: int
    # Why the server refuses one turn more, if it is not for lack of context.
    refusal: str = ""

    def warning(self, in_chat: bool) -> str:
        advice = "" if self.refusal else f"; {setting('ctx', in_chat)} gives it more room"
        return f"{self._cause()}, so the model no longer sees {self._loss()}{advice}"

    def error(self) -> FiresideError:
        advice = "" if self.refusal else ", or a larger --ctx"
        return FiresideError(self._cause(), f"pass --truncate to leave out {self._loss()}{advice}")

    def _cause(self) -> str:
        if self.refusal:
            return f"the whole chat cannot be sent ({self.refusal})"
        return f"the chat has outgrown its {self.ctx:,} tokens of context"

    def _loss(self) -> str:
        count = self.turns_left_out
        return "the first turn" if count == 1 else f"the first {count:,} turns"


def request_for(chat: Chat, settings: ChatRequest) -> ChatRequest:
    """`settings` with the chat's messages."""
    assert isinstance(settings.input, Conversation)
    conversation = replace(settings.input, messages=chat.prompt())
    return replace(settings, input=conversation, chat_id=chat.id, disk_cache=chat.disk_cache)


def fit(chat: Chat, settings: ChatRequest, last_reply: int = 0, bring_back: bool = False) -> Window:
    """If the context is nearly full, leave out old turns until it is half empty.

    Each cut makes the model read the whole prompt again, so they are few and large. `bring_back`
    lets turns return: all if there is room for them, and otherwise enough to fill half the context.
    """
    # The turns that may leave: all but the newest, whether or not that has its answer yet.
    starts = chat.turns() or [0]
    turns = len(starts) - 1

    @cache
    def measure(kept: int) -> client.Count | FiresideError:
        return _measure(replace(chat, dropped=starts[turns - kept]), settings)

    def leaves_room(kept: int) -> bool:
        count = measure(kept)
        return isinstance(count, client.Count) and _leaves_room(count, settings, last_reply)

    def leaves_half(kept: int) -> bool:
        count = measure(kept)
        return isinstance(count, client.Count) and count.tokens <= count.ctx // 2

    kept, refusal = turns - min(bisect_left(starts, chat.dropped), turns), ""
    least, most = (kept, turns if bring_back else kept) if leaves_room(kept) else (0, kept)
    if all(map(leaves_room, _doubling(least, most))):
        kept = most
    else:
        kept = _largest(leaves_half, least, most)
        if kept < turns and isinstance(error := measure(kept + 1), InvalidRequest):
            refusal = error.message
            # A limit, as on messages or images, gets the same slack as the context does.
            if _is_taken_alone(chat, starts[turns - kept - 1], starts[turns - kept], settings):
                kept = max(least, kept // 2)
    if isinstance(count := measure(kept), FiresideError):
        raise count
    chat.dropped = starts[turns - kept]
    return Window(count.tokens, count.ctx, turns - kept, refusal)


def _measure(chat: Chat, settings: ChatRequest) -> client.Count | FiresideError:
    """The prompt's length, or why the server will not even count it."""
    try:
        return client.count(request_for(chat, settings))
    except (ContextOverflow, InvalidRequest) as error:
        return error


def _is_taken_alone(chat: Chat, start: int, end: int, settings: ChatRequest) -> bool:
    alone = replace(chat, messages=chat.messages[start:end], dropped=0)
    return isinstance(_measure(alone, settings), client.Count)


def _leaves_room(count: client.Count, settings: ChatRequest, last_reply: int) -> bool:
    """Whether there is room for a reply somewhat longer than the last."""
    room = min(max(count.ctx // 8, last_reply * 3 // 2), count.ctx // 2)
    return count.tokens <= count.ctx - min(room, settings.max_tokens or room)


def _doubling(least: int, most: int) -> Iterator[int]:
    """From above `least` up to `most`, in steps that double."""
    step = 1
    while least < most:
        least, step = min(least + step, most), 2 * step
        yield least


def _largest(holds: Callable[[int], bool], least: int, most: int) -> int:
    """The largest number up to `most` that holds, or `least`. It tries none far above that."""
    for tried in _doubling(least, most):
        if not holds(tried):
            return least + bisect_left(range(least + 1, tried), True, key=lambda n: not holds(n))
        least = tried
    return least
