"""The file that `batch -o` writes, which holds whole results however the run ends."""

import itertools
import os
import shutil
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from fireside.cli.terminal.output import warn
from fireside.runtime.core import system
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.files import atomic_write

COPY_BYTES = 2**20
CLOSE_TIMEOUT_S = 600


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
            self._rewrite_when_closed(ready)

    def _rewrite_when_closed(self, changes: list[tuple[range, bytes]]) -> None:
        """Windows cannot replace a file that is open, and `changes` may be hours of work."""
        deadline = time.perf_counter() + CLOSE_TIMEOUT_S
        for attempt in itertools.count():
            try:
                self._rewrite(changes)
                return
            except PermissionError:
                if not system.IS_WINDOWS or time.perf_counter() > deadline:
                    raise
            if not attempt:
                warn(f"{self._path} is open in another program; close it to have it updated")
            time.sleep(1)

    def _rewrite(self, changes: list[tuple[range, bytes]]) -> None:
        path, old_lock = self._path.resolve(), self._locked_file
        with atomic_write(path, system.file_mode(path)) as new, path.open("rb") as old:
            # A lock belongs to a file, and not to its name.
            self._lock(os.fdopen(os.dup(new.fileno()), "ab"))
            for span, data in changes:
                while chunk := old.read(min(COPY_BYTES, span.start - old.tell())):
                    new.write(chunk)
                new.write(data)
                old.seek(span.stop)
            shutil.copyfileobj(old, new)
            if system.IS_WINDOWS:
                # This lets no other batch in, since its open file would prevent the replacement.
                old_lock.close()

    def _lock(self, file: BinaryIO) -> None:
        self._locked_file = self._locks.enter_context(file)
        if not system.try_lock(file):
            raise InvalidRequest(
                f"another batch is writing {self._path}", "wait for it, or write to another file"
            )
