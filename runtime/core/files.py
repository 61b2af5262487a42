"""Replace a file atomically."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


@contextmanager
def atomic_write(path: Path, mode: int = 0o600, *, fsync: bool = True) -> Iterator[IO[bytes]]:
    """Open a file that replaces `path` when the block ends, or is deleted if the block raises."""
    # Shortened, since the name of `path` may be as long as the file system allows.
    descriptor, name = tempfile.mkstemp(".part", f".{path.name[:100]}.", path.parent)
    partial = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            partial.chmod(mode)
            yield file
            if fsync:
                # Without this, a power cut could leave the new name on an empty file.
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
