"""What of a chat may reach the disk. Text that was excluded or deleted is never written."""

from collections.abc import Callable

from msgspec import Struct

from fireside.cli.history import chats
from fireside.cli.history.chats import Chat
from fireside.runtime.core.errors import FiresideError

Warn = Callable[[str], None]


class Retention(Struct, frozen=True):
    """Where a command's flags and a model's preset allow a chat to be written."""

    history: bool = True
    disk_cache: bool = True

    def restrict(self, chat: Chat) -> None:
        chat.save_history &= self.history
        chat.disk_cache &= self.disk_cache


def save(chat: Chat, warn: Warn) -> bool:
    """Save the chat if that is allowed, then `sync_deletions` made during its last turn."""
    chat.save()
    return sync_deletions(chat, warn)


def sync_deletions(chat: Chat, warn: Warn) -> bool:
    """Apply another process's deletions to an open chat. Return whether its messages changed.

    A deleted chat goes on in memory alone. One that has lost messages is read again.
    """
    if not chat.stored or not chat.save_history:
        return False
    try:
        rows = chat.read_row_ids()
        if rows is not None and rows.issuperset(chat.rows):
            return False
        stored = None if rows is None else chats.load(chat.id)
    except FiresideError:
        # The next save reports what is wrong with the file.
        return False
    clear_cache(chat, warn)
    if stored is None:
        chat.save_history = chat.disk_cache = False
        warn(f"chat {chat.id} was deleted, so it is no longer saved")
        return False
    unsaved = chat.messages[len(chat.rows) :]
    chat.messages, chat.rows = stored.messages + unsaved, stored.rows
    chat.dropped = min(chat.dropped, stored.dropped)
    chat.disk_cache &= stored.disk_cache
    warn("another terminal took back a part of this chat, which goes on as it is saved now")
    return True


def clear_cache(chat: Chat, warn: Warn) -> None:
    """Remove a chat's prompts from the disk cache, after some of its text was deleted."""
    from fireside.runtime.engine.cache import disk

    if chat.stored or chat.disk_cache:
        try:
            disk.clear([chat.id])
        except OSError as error:
            warn(f"this chat's cached prompts may remain in {disk.folder()}: {error.strerror}")
