"""Which of a chat's turns the model is sent, when its context cannot hold them all."""

from bisect import bisect_left

from msgspec.structs import replace

from fireside.cli import client
from fireside.cli.chats import Chat
from fireside.runtime.request import ChatRequest
from fireside.templates.messages import Conversation


def request_for(chat: Chat, settings: ChatRequest) -> ChatRequest:
    """`settings` with the chat's messages."""
    assert isinstance(settings.input, Conversation)
    return replace(settings, input=replace(settings.input, messages=chat.prompt()))


def make(chat: Chat, settings: ChatRequest, last_reply: int = 0) -> client.Count:
    """If the context is nearly full, leave out old turns until it is half empty.

    Each cut makes the model read the whole prompt again, so they are few and large.
    """
    count = _count(chat, chat.dropped, settings)
    cuts = range(chat.dropped + 2, len(chat.messages), 2)
    if not cuts or _leaves_room(count, settings, last_reply):
        return count

    def fits(cut: int) -> bool:
        return _count(chat, cut, settings).tokens <= count.ctx // 2

    chat.dropped = cuts[bisect_left(cuts[:-1], True, key=fits)]
    return _count(chat, chat.dropped, settings)


def bring_back(chat: Chat, settings: ChatRequest) -> None:
    """Send the turns that have left again, if this context holds them all."""
    if chat.dropped and _leaves_room(_count(chat, 0, settings), settings, 0):
        chat.dropped = 0


def left_out(chat: Chat, ctx: int, remedy: str) -> str:
    turns = "turn" if chat.dropped == 2 else f"{chat.dropped // 2} turns"
    return (
        f"the chat has outgrown its {ctx:,} tokens of context, so the model no longer sees the"
        f" first {turns}; {remedy} gives it more room"
    )


def _leaves_room(count: client.Count, settings: ChatRequest, last_reply: int) -> bool:
    """Whether there is room for a reply somewhat longer than the last."""
    room = min(max(count.ctx // 8, last_reply * 3 // 2), count.ctx // 2)
    return count.tokens <= count.ctx - min(room, settings.max_tokens or room)


def _count(chat: Chat, dropped: int, settings: ChatRequest) -> client.Count:
    return client.count(request_for(replace(chat, dropped=dropped), settings))
