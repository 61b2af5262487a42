"""Deletes model files that an engine may have mapped into memory.

Windows cannot delete such a file, but can move it. So it waits in a folder until its model is
unloaded, as its blocks would on any other system.
"""

import os
from contextlib import suppress
from pathlib import Path

from fireside.runtime.core import system
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.store import manifest


def require_deletable(folder: Path) -> None:
    """Raise if a program holds one of the folder's files, before a model is left half deleted."""
    if not system.IS_WINDOWS:
        return
    for file in filter(Path.is_file, folder.iterdir()):
        try:
            system.replace(file, file)
        except PermissionError:
            raise FiresideError(
                f"{file.name} is open in another program, or is being loaded",
                "close that program or wait for the load, and run this again",
            ) from None


def delete(file: Path) -> None:
    if not system.IS_WINDOWS:
        file.unlink(missing_ok=True)
    elif file.exists():
        # Moved first, since even a deletion that succeeds may keep the name taken for a while.
        _folder().mkdir(exist_ok=True)
        system.replace(file, _folder() / os.urandom(8).hex())
        empty()


def empty() -> None:
    """Delete the files that no engine has mapped any more."""
    for file in _folder().glob("*"):
        with suppress(OSError):
            file.unlink()


def _folder() -> Path:
    return manifest.root() / ".trash"
