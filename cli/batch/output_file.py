"""The file that `batch -o` writes, which holds whole results however the run ends."""

import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.files import atomic_write

COPY_BYTES = 2**20


@contextmanager
def locked(output: Path) -> Iterator[None]:
    """Create the output if need be, and keep out other batches, whose rows would interleave."""
    output.open("ab").close()
    file = output.resolve()
    try:
        lock = FileLock(file.with_name(f".{file.name}.fireside-lock")).acquire(blocking=False)
    except Timeout:
        raise InvalidRequest(
            f"another batch is writing {output}", "wait for it, or write to another file"
        ) from None
    with lock:
        yield


def splice(output: Path, changes: Iterable[tuple[range, bytes]]) -> None:
    """Replace these byte ranges, which come in order. If `changes` raises, those so far are made.

    The file is replaced whole, so a killed run loses no earlier result, and a program that is
    reading the file keeps the old one.
    """
    ready = []
    try:
        for change in changes:
            ready.append(change)
    finally:
        file = output.resolve()
        with atomic_write(file, stat.S_IMODE(file.stat().st_mode)) as new, file.open("rb") as old:
            for span, data in ready:
                while chunk := old.read(min(COPY_BYTES, span.start - old.tell())):
                    new.write(chunk)
                new.write(data)
                old.seek(span.stop)
            shutil.copyfileobj(old, new)
