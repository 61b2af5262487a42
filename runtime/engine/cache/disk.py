"""The folder of cached prompts: writing to it, its size, and removing entries for good.

Any number of engines may still hold a removed prompt in memory. So `clear` leaves a tombstone, an
empty file whose time is that of the clearing, and `write` refuses what was requested before it.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from fireside.runtime.core import system
from fireside.runtime.core.files import atomic_write
from fireside.runtime.core.paths import cache_dir

# An entry is removed once it has not been used for this long.
MAX_AGE_S = 7 * 24 * 3600
# The name of the tombstone that covers all chats.
_ALL = "all"


class _Cleared(Exception):
    """Abandons the write of an entry whose chat was cleared after its request."""


def folder() -> Path:
    return cache_dir() / "prompts"


def new_name(chat_id: str) -> str:
    """Make a file name that starts with its chat's tag, so that `clear` need open no file."""
    return f"{_tag(chat_id)}-{os.urandom(8).hex()}.kv"


def files(chat_id: str | None = None) -> dict[Path, os.stat_result]:
    """List one chat's entries or all, for every model, the least recently used first."""
    found = _stats(folder().glob(f"*/{'' if chat_id is None else _tag(chat_id)}*.kv"))
    return dict(sorted(found.items(), key=lambda item: item[1].st_mtime))


def usage() -> tuple[int, int]:
    """Count the entries and their bytes."""
    found = files()
    return len(found), sum(stat.st_size for stat in found.values())


def clear(chat_ids: Iterable[str] | None = None) -> None:
    """Remove these chats' entries, or all, and keep every engine from writing them again."""
    tags = {_ALL} if chat_ids is None else set(map(_tag, chat_ids))
    now = time.time()
    try:
        _tombstones().mkdir(system.PRIVATE_FOLDER_MODE, parents=True, exist_ok=True)
        for tag in tags:
            (_tombstones() / tag).touch()
            os.utime(_tombstones() / tag, (now, now))
    finally:
        # Partial files go first, since each may become an entry at any moment.
        for pattern in ("*/*.part", "*/*.kv"):
            for path in folder().glob(pattern):
                if _ALL in tags or _tag_of(path) in tags:
                    path.unlink(missing_ok=True)


def trim(max_bytes: int) -> None:
    """Remove the least recently used entries until the rest fit in `max_bytes` bytes."""
    remove_expired()
    found = files()
    excess = sum(stat.st_size for stat in found.values()) - max_bytes
    for path, stat in found.items():
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= stat.st_size


def write(path: Path, parts: Iterable[bytes | memoryview], requested_at: float) -> None:
    """Write an entry that only its owner can read, unless a tombstone forbids it."""
    # FileNotFoundError means that another process has removed the file, which is only a miss.
    with contextlib.suppress(_Cleared, FileNotFoundError):
        # Checksums catch a torn entry, and a read may be waiting for this write, so skip fsync.
        with atomic_write(path, fsync=False) as file:
            # The lock ends with this process, so `remove_expired` can tell an abandoned file.
            system.try_lock(file)
            # The partial file exists before this check, so a `clear` that it misses removes it.
            if requested_at <= _cutoff(_tag_of(path)):
                raise _Cleared
            file.writelines(parts)
        os.utime(path, (requested_at, requested_at))


def remove(path: Path) -> None:
    """Remove a file, if it is there and can be removed."""
    with contextlib.suppress(OSError):
        path.unlink()


def remove_expired() -> None:
    """Remove old entries and tombstones, and the partial files of engines that were killed."""
    oldest = time.time() - MAX_AGE_S
    for path, stat in (files() | _stats(_tombstones().glob("*"))).items():
        if stat.st_mtime < oldest:
            remove(path)
    for path in folder().glob("*/*.part"):
        if _is_abandoned(path):
            remove(path)


def _is_abandoned(partial: Path) -> bool:
    with contextlib.suppress(OSError), open(partial, "r+b", opener=system.open_file) as file:
        return system.try_lock(file)
    return False


def _cutoff(tag: str) -> float:
    """The time up to which a chat's requests have been cleared, or have expired."""
    tombstones = _stats([_tombstones() / tag, _tombstones() / _ALL]).values()
    return max([time.time() - MAX_AGE_S, *(stat.st_mtime for stat in tombstones)])


def _tombstones() -> Path:
    return cache_dir() / "cleared"


def _tag(chat_id: str) -> str:
    return hashlib.sha256(chat_id.encode()).hexdigest()[:12]


def _tag_of(path: Path) -> str:
    # `atomic_write` names a partial file after its entry, with a leading dot.
    return path.name.removeprefix(".").partition("-")[0]


def _stats(paths: Iterable[Path]) -> dict[Path, os.stat_result]:
    found = {}
    for path in paths:
        # Other processes add and remove files at any time.
        with contextlib.suppress(FileNotFoundError):
            found[path] = path.stat()
    return found
