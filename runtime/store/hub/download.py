"""Fetches one file, going on from where an earlier try stopped, and checks it."""

import hashlib
import os
from pathlib import Path

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.store.hub.repository import Repository
from fireside.runtime.store.manifest import File
from fireside.runtime.store.reporter import Reporter

CHUNK = 1 << 20
# The hub may refuse to send more than 50 GB in one answer, but sends any file in ranges.
SPAN = 20 * 10**9


def download(repository: Repository, file: File, folder: Path, reporter: Reporter) -> Path:
    """The whole, checked file in `folder`, named by its checksum so that versions never mix."""
    whole, part = folder / file.checksum, folder / f"{file.checksum}.part"
    if whole.exists():
        return whole
    _fetch(repository, file, part, reporter)
    if not is_intact(part, file, reporter):
        part.unlink()
        raise FiresideError(
            f"{file.name} does not match the hub's checksum, and was thrown away", "pull again"
        )
    return part.replace(whole)


def fetched(file: File, folder: Path) -> int:
    """The bytes of `file` that earlier tries left in `folder`."""
    return sum(path.stat().st_size for path in folder.glob(f"{file.checksum}*"))


def _fetch(repository: Repository, file: File, part: Path, reporter: Reporter) -> None:
    part.touch()
    while (before := part.stat().st_size) < file.size:
        repository.ask(
            lambda: _append(repository, file, part, reporter), lambda: part.stat().st_size
        )
        if part.stat().st_size <= before:
            raise FiresideError(f"the hub sent only a part of {file.name}", "pull again")


def _append(repository: Repository, file: File, part: Path, reporter: Reporter) -> None:
    start = part.stat().st_size
    if start >= file.size:
        # The connection broke after the last byte.
        return
    last = start + SPAN - 1 if start + SPAN < file.size else ""
    with repository.stream(file.path, f"{start}-{last}" if start or last else "") as response:
        # A server that ignores Range sends the file from its start.
        if response.status_code != 206:
            start = 0
        reporter.start(f"downloading {file.name}", file.size, start)
        with part.open("ab" if start else "wb") as out:
            for chunk in response.iter_bytes():
                out.write(chunk)
                reporter.advance(len(chunk))
                if out.tell() > file.size:
                    break
            out.flush()
            os.fsync(out.fileno())


def is_intact(path: Path, file: File, reporter: Reporter) -> bool:
    """Whether the file at `path` has the hub's checksum for `file`."""
    large = len(file.checksum) == 64
    digest = hashlib.sha256() if large else hashlib.sha1(b"blob %d\0" % file.size)
    reporter.start(f"checking {file.name}", file.size)
    with path.open("rb") as data:
        while chunk := data.read(CHUNK):
            digest.update(chunk)
            reporter.advance(len(chunk))
    return digest.hexdigest() == file.checksum
