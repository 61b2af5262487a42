"""Keep a command's output from overwriting, or feeding back into, a file that it reads."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from fireside.runtime.core.errors import InvalidRequest

STDOUT = 1
HINT = "write the output to another file"

# The name of each file that was read, by device and inode, which no link or spelling changes.
_inputs: dict[tuple[int, int], str] = {}


def register_input(file: int | Path | str, name: Path | str) -> None:
    """Record that the command reads this path or descriptor, and refuse it if it is stdout."""
    if not (file_id := _file_id(file)):
        return
    if file_id == _file_id(STDOUT):
        emptied = "" if os.fstat(STDOUT).st_size else ", and the shell's > has emptied it"
        raise InvalidRequest(f"{name} is the output too{emptied}", HINT)
    _inputs[file_id] = str(name)


def check_output(output: Path) -> None:
    """Refuse an output file that has been registered as an input."""
    if (file_id := _file_id(output)) in _inputs:
        name = _inputs[file_id]
        read_as = "" if name == str(output) else f" (as {name})"
        raise InvalidRequest(f"{output} is an input too{read_as}", HINT)


def is_same_file(first: int | Path, second: int | Path) -> bool:
    file_id = _file_id(first)
    return file_id is not None and file_id == _file_id(second)


def _file_id(file: int | Path | str) -> tuple[int, int] | None:
    """Get a regular file's device and inode. Other files may safely be read and written."""
    with suppress(OSError):
        status = os.stat(file)  # noqa: PTH116 (may be a descriptor)
        # Some of Windows' network and cloud drives give every file the inode 0.
        if stat.S_ISREG(status.st_mode) and status.st_ino:
            return status.st_dev, status.st_ino
    return None
