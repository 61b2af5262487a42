"""Deletes model files that an engine may have mapped into memory.

Windows cannot delete such a file, but can move it. So it waits in a folder until its model is
unloaded, as its blocks would on any other system.
"""

import os
from contextlib import suppress
from pathlib import Path

from fireside.runtime.core import system
from fireside.runtime.store import manifest


def delete(file: Path) -> None:
    try:
        file.unlink(missing_ok=True)
    except PermissionError:
        if not system.IS_WINDOWS:
            raise
        _folder().mkdir(exist_ok=True)
        file.rename(_folder() / os.urandom(8).hex())


def empty() -> None:
    """Delete the files that no engine has mapped any more."""
    for file in _folder().glob("*"):
        with suppress(OSError):
            file.unlink()


def _folder() -> Path:
    return manifest.root() / ".trash"
