"""Downloads one of a repository's files, and verifies it against the hub's checksum."""

import hashlib
from functools import partial
from pathlib import Path

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.store.download import download
from fireside.runtime.store.hub.errors import HUB, translate_errors
from fireside.runtime.store.hub.repository import Repository
from fireside.runtime.store.manifest import File
from fireside.runtime.store.reporter import Reporter

CHUNK_BYTES = 1 << 20


def fetch_file(repository: Repository, file: File, folder: Path, reporter: Reporter) -> Path:
    """Return the verified file in `folder`. It is named by checksum, so versions never mix."""
    complete, part = folder / file.checksum, folder / f"{file.checksum}.part"
    if complete.exists():
        return complete
    open_stream, label = partial(repository.stream, file.path), f"downloading {file.name}"
    with translate_errors(repository.name):
        download(open_stream, part, reporter, label=label, server=HUB, total_bytes=file.size)
    if not matches_checksum(part, file, reporter):
        part.unlink()
        raise FiresideError(
            f"{file.name} does not match the hub's checksum, and was thrown away", "pull again"
        )
    return part.replace(complete)


def downloaded_bytes(file: File, folder: Path) -> int:
    """Count the bytes of `file` that earlier attempts left in `folder`."""
    return sum(path.stat().st_size for path in folder.glob(f"{file.checksum}*"))


def matches_checksum(path: Path, file: File, reporter: Reporter) -> bool:
    """Compare with the hub's checksum: a SHA-256 for LFS files, else Git's SHA-1 of the blob."""
    is_lfs = len(file.checksum) == 64
    digest = hashlib.sha256() if is_lfs else hashlib.sha1(b"blob %d\0" % file.size)
    label = f"checking {file.name}"
    reporter.progress(label, 0, file.size)
    with path.open("rb") as data:
        while chunk := data.read(CHUNK_BYTES):
            digest.update(chunk)
            reporter.progress(label, data.tell(), file.size)
    return digest.hexdigest() == file.checksum
