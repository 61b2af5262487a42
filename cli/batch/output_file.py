"""The file that `batch -o` writes, which holds whole results however the run ends."""

import os
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from fireside.runtime.core import system
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.files import atomic_write

COPY_BYTES = 2**20


class OutputFile:
    """The output, locked until `locks` closes, since two batches would interleave their rows."""

    def __init__(self, path: Path, locks: ExitStack) -> None:
        self._path, self._locks = path, locks
        self._lock(open(path, "ab", opener=system.open_file))  # noqa: SIM115

    def splice(self, changes: Iterable[tuple[range, bytes]]) -> None:
        """Replace these byte ranges, in order. If `changes` raises, those so far are made.

        The file is replaced whole, so a killed run loses no earlier result, and a program that is
        reading the file keeps the old one.
        """
        ready = []
        try:
            for change in changes:
                ready.append(change)
        finally:
            path = self._path.resolve()
            with atomic_write(path, system.file_mode(path)) as new, path.open("rb") as old:
                # A lock belongs to a file, and not to its name.
                old_lock = self._locked_file
                self._lock(os.fdopen(os.dup(new.fileno()), "ab"))
                for span, data in ready:
                    while chunk := old.read(min(COPY_BYTES, span.start - old.tell())):
                        new.write(chunk)
                    new.write(data)
                    old.seek(span.stop)
                shutil.copyfileobj(old, new)
                if system.IS_WINDOWS:
                    # It cannot replace a file that is open, so it cannot replace another batch's.
                    old_lock.close()

    def _lock(self, file: BinaryIO) -> None:
        self._locked_file = self._locks.enter_context(file)
        if not system.try_lock(file):
            raise InvalidRequest(
                f"another batch is writing {self._path}", "wait for it, or write to another file"
            )
