"""The folder of cached prompts: writing to it safely, its size, and clearing it."""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from fireside.runtime.core.paths import cache_dir


def folder() -> Path:
    return cache_dir() / "prompts"


def owner_tag(chat_id: str) -> str:
    """The start of the names of a chat's files, so that they are found without opening any."""
    return hashlib.sha256(chat_id.encode()).hexdigest()[:12]


def files(chat_id: str | None = None) -> dict[Path, os.stat_result]:
    """One chat's files or all, for every model, the least recently used first."""
    found = {}
    for path in _paths(chat_id, ".kv"):
        # Engines add and remove files at any time.
        with contextlib.suppress(FileNotFoundError):
            found[path] = path.stat()
    return dict(sorted(found.items(), key=lambda item: item[1].st_mtime))


def usage() -> tuple[int, int]:
    """The number of entries, and their bytes."""
    found = files()
    return len(found), sum(stat.st_size for stat in found.values())


def clear(chat_id: str | None = None) -> int:
    """Remove one chat's entries or all, and return the bytes freed."""
    found = files(chat_id)
    for path in [*found, *_paths(chat_id, ".part")]:
        path.unlink(missing_ok=True)
    return sum(stat.st_size for stat in found.values())


def trim(limit: int) -> None:
    """Remove the least recently used entries until the rest fit in `limit` bytes."""
    remove_abandoned()
    found = files()
    excess = sum(stat.st_size for stat in found.values()) - limit
    for path, stat in found.items():
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= stat.st_size


def write(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    """Write an entry that only its owner can read. It gets its name once it is whole."""
    partial = path.with_suffix(".part")
    try:
        partial.touch(0o600)
        with partial.open("r+b") as file:
            # The lock ends with this process, which is how `remove_abandoned` tells.
            fcntl.flock(file, fcntl.LOCK_EX)
            file.writelines(parts)
            file.flush()
            partial.rename(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_abandoned() -> None:
    """Remove the partial files of engines that were killed as they wrote."""
    for path in _paths(None, ".part"):
        with contextlib.suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


def _paths(chat_id: str | None, ending: str) -> Iterable[Path]:
    return folder().glob(f"*/{'' if chat_id is None else owner_tag(chat_id)}*{ending}")
