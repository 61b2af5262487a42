"""The file that `batch -o` writes, which holds whole results however the run ends."""

import fcntl
import os
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from fireside.runtime.core.errors import InvalidRequest

COPY_BYTES = 2**20


class ResultsFile:
    """Locked until `stack` closes, since two batches would interleave their rows."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._path, self._stack = path, stack
        self.file = self._locked(path)

    def splice(self, changes: Iterable[tuple[range, bytes]]) -> None:
        """Put new bytes in place of these spans, which come in order.

        A copy takes the file's place at the end, so a killed run loses no earlier result, and a
        program that is reading the file keeps the old one. If `changes` raises, those so far stay.
        """
        path = self._path.resolve()
        temporary = path.with_name(f".{path.name}.fireside-new")
        temporary.unlink(missing_ok=True)
        copy = self._locked(temporary)
        shutil.copymode(path, temporary)
        # Both places are noted in one assignment, which Ctrl-C cannot divide.
        read, written = 0, 0
        with path.open("rb") as old:
            try:
                for span, data in changes:
                    while old.tell() < span.start:
                        copy.write(old.read(min(COPY_BYTES, span.start - old.tell())))
                    copy.write(data)
                    read, written = old.seek(span.stop), copy.tell()
            finally:
                old.seek(read)
                copy.truncate(written)
                shutil.copyfileobj(old, copy)
                copy.flush()
                os.fsync(copy.fileno())
                temporary.replace(path)
                self.file = copy

    def _locked(self, path: Path) -> BinaryIO:
        file = self._stack.enter_context(path.open("ab"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidRequest(
                f"another batch is writing {self._path}", "wait for it, or write to another file"
            ) from None
        return file
