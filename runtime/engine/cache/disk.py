"""The folder of cached prompts: its size, and clearing it."""

import contextlib
import hashlib
import os
from pathlib import Path

from fireside.runtime.paths import cache_dir


def folder() -> Path:
    return cache_dir() / "prompts"


def owner_tag(chat_id: str) -> str:
    """The start of the names of a chat's files, so that they are found without opening any."""
    return hashlib.sha256(chat_id.encode()).hexdigest()[:12]


def files(chat_id: str | None = None) -> dict[Path, os.stat_result]:
    """One chat's files or all, for every model, the least recently used first."""
    found = {}
    for path in folder().glob(f"*/{'' if chat_id is None else owner_tag(chat_id)}*"):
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
    for path in found:
        path.unlink(missing_ok=True)
    return sum(stat.st_size for stat in found.values())


def trim(limit: int) -> None:
    """Remove the least recently used entries until the rest fit in `limit` bytes."""
    found = files()
    excess = sum(stat.st_size for stat in found.values()) - limit
    for path, stat in found.items():
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= stat.st_size
