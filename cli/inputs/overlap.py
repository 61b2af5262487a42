"""Keeps a command's output from replacing or feeding any file that the command reads."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from fireside.runtime.core.errors import InvalidRequest

STDOUT = 1
ELSEWHERE = "write the output to another file"

# The name of each file that was read, by device and inode, which no link or spelling changes.
_inputs: dict[tuple[int, int], str] = {}


def register_input(file: int | Path | str, name: Path | str) -> None:
    """Record that the command reads this path or descriptor, and refuse it if it is stdout."""
    if not (identity := _identity(file)):
        return
    if identity == _identity(STDOUT):
        emptied = "" if os.fstat(STDOUT).st_size else ", and the shell's > has emptied it"
        raise InvalidRequest(f"{name} is the output too{emptied}", ELSEWHERE)
    _inputs[identity] = str(name)


def check_output(output: Path) -> None:
    """Refuse a file that is one of the inputs so far."""
    if (identity := _identity(output)) in _inputs:
        name = _inputs[identity]
        read_as = "" if name == str(output) else f" (as {name})"
        raise InvalidRequest(f"{output} is an input too{read_as}", ELSEWHERE)


def is_same_file(first: int | Path, second: int | Path) -> bool:
    identity = _identity(first)
    return identity is not None and identity == _identity(second)


def _identity(file: int | Path | str) -> tuple[int, int] | None:
    """None for a terminal, a pipe or a device, which may well be both read and written."""
    with suppress(OSError):
        status = os.stat(file)  # noqa: PTH116 (may be a descriptor)
        if stat.S_ISREG(status.st_mode):
            return status.st_dev, status.st_ino
    return None
