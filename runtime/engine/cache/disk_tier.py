"""One model's snapshots on disk, written by a thread of their own.

A file is MAGIC, the header's length and CRC-32, the header in MessagePack, then the state and each
checkpoint. Anything unexpected in one makes it a miss.
"""

import os
import shutil
import struct
import sys
import zlib
from array import array
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec

from fireside.runtime.core import hardware, system
from fireside.runtime.engine.cache import disk
from fireside.runtime.engine.cache.prefix import Prefix, Scope, Snapshot

MAGIC = b"fireside prompt cache 2\n"
DEFAULT_MAX_BYTES = 10 * 10**9
_PREAMBLE = struct.Struct(f"<{len(MAGIC)}sII")


class FileHeader(msgspec.Struct):
    tokens: bytes
    scope: Scope
    chat_id: str
    shortest_resumable: int
    checkpoints: list[int]
    # The size and CRC-32 of the state, and then of each checkpoint.
    blobs: list[tuple[int, int]]


@dataclass(eq=False, kw_only=True)
class DiskEntry(Prefix):
    path: Path
    shortest_resumable: int
    checkpoints: list[int]


class DiskTier:
    def __init__(self, key: str, max_bytes: int | None) -> None:
        """`key` identifies everything that affects a state, apart from its tokens and scope."""
        self._folder = disk.folder() / key
        self._max_bytes = max_bytes
        self._writer = ThreadPoolExecutor(1)
        self._last_write: Future[None] | None = None
        disk.remove_expired()
        self.entries = [entry for path in self._folder.glob("*.kv") if (entry := _read_entry(path))]

    @property
    def busy(self) -> bool:
        """Whether a write is in progress."""
        return self._last_write is not None and not self._last_write.done()

    def max_bytes(self) -> int:
        """The limit on the disk cache's size, for all models together."""
        if self._max_bytes is not None:
            return self._max_bytes
        existing = next(folder for folder in self._folder.parents if folder.exists())
        return min(DEFAULT_MAX_BYTES, (shutil.disk_usage(existing).free + disk.usage()[1]) // 10)

    def refresh(self) -> None:
        """Drop the entries whose files have gone, as any process may trim or clear the folder."""
        if not self.busy:
            self.entries = [entry for entry in self.entries if entry.path.exists()]

    def add(self, snapshot: Snapshot, requested_at: float, replaces: list[DiskEntry]) -> None:
        """Queue a snapshot to be written, in place of the entries in `replaces`."""
        path = self._folder / disk.new_name(snapshot.chat_id)
        entry = DiskEntry(
            tokens=snapshot.tokens,
            scope=snapshot.scope,
            chat_id=snapshot.chat_id,
            path=path,
            shortest_resumable=snapshot.shortest_resumable,
            checkpoints=list(snapshot.checkpoints),
        )
        self.entries = [*(old for old in self.entries if old not in replaces), entry]
        self._last_write = self._writer.submit(self._write, snapshot, requested_at, path, replaces)

    def read(self, entry: DiskEntry) -> Snapshot | None:
        """Load an entry. Returns None if it is gone, damaged or too large for free memory.

        This runs between two steps, so running sequences wait for it.
        """
        if self.busy and not entry.path.exists():
            self.wait()
        try:
            if entry.path.stat().st_size > hardware.free_memory() // 2:
                return None
            with open(entry.path, "rb", opener=system.open_file) as file:
                state, *checkpoints = [
                    _read_verified(file, *blob) for blob in _read_header(file).blobs
                ]
            os.utime(entry.path)
        except (OSError, ValueError):
            self.discard(entry)
            return None
        return Snapshot(
            tokens=entry.tokens,
            scope=entry.scope,
            chat_id=entry.chat_id,
            state=state,
            shortest_resumable=entry.shortest_resumable,
            checkpoints=dict(zip(entry.checkpoints, checkpoints, strict=True)),
        )

    def discard(self, entry: DiskEntry) -> None:
        self.entries.remove(entry)
        disk.remove(entry.path)

    def wait(self) -> None:
        """Wait for the queued writes."""
        self._writer.submit(lambda: None).result()

    def _write(
        self, snapshot: Snapshot, requested_at: float, path: Path, replaces: list[DiskEntry]
    ) -> None:
        blobs = [snapshot.state, *snapshot.checkpoints.values()]
        header = msgspec.msgpack.encode(
            FileHeader(
                snapshot.tokens.tobytes(),
                snapshot.scope,
                snapshot.chat_id,
                snapshot.shortest_resumable,
                list(snapshot.checkpoints),
                [(len(blob), zlib.crc32(blob)) for blob in blobs],
            )
        )
        parts: list[bytes | memoryview] = [
            _PREAMBLE.pack(MAGIC, len(header), zlib.crc32(header)),
            header,
            *blobs,
        ]
        try:
            for folder in (self._folder.parent, self._folder):
                folder.mkdir(system.PRIVATE_FOLDER_MODE, parents=True, exist_ok=True)
            for old in replaces:
                disk.remove(old.path)
            max_other_bytes = self.max_bytes() - sum(map(len, parts))
            if max_other_bytes < 0:
                return
            disk.trim(max_other_bytes)
            disk.write(path, parts, requested_at)
        except OSError as error:
            print(f"warning: a prompt was not cached on disk: {error}", file=sys.stderr)


def _read_entry(path: Path) -> DiskEntry | None:
    try:
        with open(path, "rb", opener=system.open_file) as file:
            header = _read_header(file)
    except (OSError, ValueError):
        disk.remove(path)
        return None
    return DiskEntry(
        tokens=array("q", header.tokens),
        scope=header.scope,
        chat_id=header.chat_id,
        path=path,
        shortest_resumable=header.shortest_resumable,
        checkpoints=header.checkpoints,
    )


def _read_header(file: BinaryIO) -> FileHeader:
    magic, size, checksum = _PREAMBLE.unpack(file.read(_PREAMBLE.size).ljust(_PREAMBLE.size))
    if magic != MAGIC or size > os.fstat(file.fileno()).st_size:
        raise ValueError("not a cached prompt")
    return msgspec.msgpack.decode(_read_verified(file, size, checksum), type=FileHeader)


def _read_verified(file: BinaryIO, size: int, checksum: int) -> memoryview:
    data = file.read(size)
    if len(data) != size or zlib.crc32(data) != checksum:
        raise ValueError("damaged")
    return memoryview(data)
