"""Replace a file atomically."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from fireside.runtime.core import system


@contextmanager
def atomic_write(path: Path, mode: int = 0o600, *, fsync: bool = True) -> Iterator[IO[bytes]]:
    """Open a file that replaces `path` when the block ends, or is deleted if the block raises."""
    # Shortened, since the name of `path` may be as long as the file system allows.
    partial = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}.part")
    descriptor = system.open_file(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with os.fdopen(descriptor, "wb") as file:
            # The umask may have taken bits away.
            partial.chmod(mode)
            yield file
            if fsync:
                # Without this, a power cut could leave the new name on an empty file.
                file.flush()
                os.fsync(file.fileno())
        system.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
