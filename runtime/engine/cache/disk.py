"""The folder of cached prompts: writing to it, its size, and removing entries for good.

Any number of engines may still hold a removed prompt in memory. So `clear` leaves a tombstone, an
empty file whose time is that of the clearing, and `write` refuses what was requested before it.
"""

import contextlib
import fcntl
import hashlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from fireside.runtime.core.paths import cache_dir

# An entry is removed once it has not been used for this long.
MAX_AGE_SECONDS = 7 * 24 * 3600
# In place of a chat's tag, for the tombstone of the whole cache.
_ALL = "all"


def folder() -> Path:
    return cache_dir() / "prompts"


def new_name(chat_id: str) -> str:
    """A name for an entry. Its start tells its chat, so that no file need be opened."""
    return f"{_tag(chat_id)}-{os.urandom(8).hex()}.kv"


def files(chat_id: str | None = None) -> dict[Path, os.stat_result]:
    """One chat's entries or all, for every model, the least recently used first."""
    found = _stats(folder().glob(f"*/{'' if chat_id is None else _tag(chat_id)}*.kv"))
    return dict(sorted(found.items(), key=lambda item: item[1].st_mtime))


def usage() -> tuple[int, int]:
    """The number of entries, and their bytes."""
    found = files()
    return len(found), sum(stat.st_size for stat in found.values())


def clear(chat_ids: Iterable[str] | None = None) -> None:
    """Remove these chats' entries, or all, and keep every engine from writing them again."""
    tags = {_ALL} if chat_ids is None else set(map(_tag, chat_ids))
    now = time.time()
    try:
        _tombstones().mkdir(0o700, parents=True, exist_ok=True)
        for tag in tags:
            (_tombstones() / tag).touch()
            os.utime(_tombstones() / tag, (now, now))
    finally:
        # Partial files go first, since each may become an entry at any moment.
        for pattern in ("*/*.part", "*/*.kv"):
            for path in folder().glob(pattern):
                if _ALL in tags or _tag_of(path) in tags:
                    path.unlink(missing_ok=True)


def trim(limit: int) -> None:
    """Remove the least recently used entries until the rest fit in `limit` bytes."""
    remove_expired()
    found = files()
    excess = sum(stat.st_size for stat in found.values()) - limit
    for path, stat in found.items():
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= stat.st_size


def write(path: Path, parts: Iterable[bytes | memoryview], requested_at: float) -> None:
    """Write an entry that only its owner can read. It gets its name once it is whole."""
    partial = path.with_suffix(".part")
    try:
        # The file comes before the check, so a `clear` that the check misses removes the file.
        partial.touch(0o600)
        if requested_at <= _cutoff(_tag_of(path)):
            return
        with contextlib.suppress(FileNotFoundError), partial.open("r+b") as file:
            # The lock ends with this process, which is how `remove_expired` tells.
            fcntl.flock(file, fcntl.LOCK_EX)
            file.writelines(parts)
            file.flush()
            os.utime(partial, (requested_at, requested_at))
            partial.rename(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_expired() -> None:
    """Remove old entries and tombstones, and the partial files of engines that were killed."""
    oldest = time.time() - MAX_AGE_SECONDS
    for path, stat in (files() | _stats(_tombstones().glob("*"))).items():
        if stat.st_mtime < oldest:
            with contextlib.suppress(OSError):
                path.unlink()
    for path in folder().glob("*/*.part"):
        with contextlib.suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


def _cutoff(tag: str) -> float:
    """The time up to which a chat's requests have been cleared, or have expired."""
    tombstones = _stats([_tombstones() / tag, _tombstones() / _ALL]).values()
    return max([time.time() - MAX_AGE_SECONDS, *(stat.st_mtime for stat in tombstones)])


def _tombstones() -> Path:
    return cache_dir() / "cleared"


def _tag(chat_id: str) -> str:
    return hashlib.sha256(chat_id.encode()).hexdigest()[:12]


def _tag_of(path: Path) -> str:
    return path.name.partition("-")[0]


def _stats(paths: Iterable[Path]) -> dict[Path, os.stat_result]:
    found = {}
    for path in paths:
        # Other processes add and remove files at any time.
        with contextlib.suppress(FileNotFoundError):
            found[path] = path.stat()
    return found
