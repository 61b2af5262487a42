"""Caches on disk what model listings need from each GGUF header, to read it only once.

The parameter count comes after the vocabulary, and skipping that takes up to 0.1 s a file.
"""

import asyncio
import logging
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import DecodeError, Struct, json

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.files import atomic_write
from fireside.runtime.core.paths import cache_dir
from fireside.runtime.models.resolver import ResolvedTarget
from fireside.runtime.store.header import Header, read_header
from fireside.runtime.store.stored import FileStamp

# A listing's wait for headers. Routers and chat front ends give up after 5 or 10 seconds.
READ_TIMEOUT_S = 2

log = logging.getLogger("fireside")


class HeaderSummary(Struct, frozen=True):
    """The defaults stand for a file that has not been read yet."""

    architecture: str = ""
    parameters: int = 0
    quant: str = ""
    # The context that it was trained for.
    context: int = 0
    embeds: bool = False

    @classmethod
    def of(cls, header: Header) -> "HeaderSummary":
        fields = header.architecture, header.num_parameters, header.quant
        return cls(*fields, header.context_length, header.embeds)


class _CacheFile(Struct):
    version: Literal[1]
    files: dict[str, tuple[FileStamp | None, HeaderSummary]]


class HeaderCache:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._file = cache_dir() / "model-facts.json"
        # Only that thread changes these.
        self._entries: dict[str, tuple[FileStamp | None, HeaderSummary]] = {}
        self._damaged: set[tuple[Path, FileStamp | None]] = set()
        self._is_loaded = False
        self._is_closed = False

    async def refresh(self, models: Iterable[ResolvedTarget | None]) -> None:
        """Read the headers that are not cached. After the timeout, reading goes on unawaited."""
        new = [model for model in models if model and not self._is_cached(model)]
        try:
            async with asyncio.timeout(READ_TIMEOUT_S):
                if new:
                    await asyncio.wrap_future(self._thread.submit(self._read, new))
        except TimeoutError:
            num_unread = sum(not self._is_cached(model) for model in new)
            log.info(
                "%d new models are listed without details until their files are read", num_unread
            )

    def get(self, model: ResolvedTarget) -> HeaderSummary | None:
        """Return the cached summary: None for a damaged file, the defaults for an unread one."""
        if self._is_cached(model):
            return self._entries[str(model.stored.path)][1]
        return None if (model.stored.path, model.stamp) in self._damaged else HeaderSummary()

    def close(self) -> None:
        """Stop reading headers, since the process cannot exit before its threads do."""
        self._is_closed = True

    def _is_cached(self, model: ResolvedTarget) -> bool:
        entry = self._entries.get(str(model.stored.path))
        return entry is not None and entry[0] == model.stamp

    def _read(self, models: list[ResolvedTarget]) -> None:
        if not self._is_loaded:
            self._is_loaded = True
            with suppress(OSError, DecodeError, UnicodeDecodeError):
                self._entries = json.decode(self._file.read_bytes(), type=_CacheFile).files
        changed = False
        for model in models:
            if not self._is_cached(model) and not self._is_closed:
                path = model.stored.path
                try:
                    self._entries[str(path)] = model.stamp, HeaderSummary.of(read_header(path))
                    changed = True
                except FiresideError:
                    self._damaged.add((path, model.stamp))
        if changed:
            self._save()

    def _save(self) -> None:
        existing = {
            path: entry for path, entry in self._entries.items() if os.access(path, os.F_OK)
        }
        # In a read-only home, the next server reads the headers again.
        with suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._file) as file:
                file.write(json.encode(_CacheFile(1, existing)))
