"""What lists of models say about each file, kept on disk so that a header is read only once.

The count of parameters lies behind the vocabulary, and stepping over that takes up to 0.1 s a file.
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
from fireside.runtime.models.resolve import Resolved
from fireside.runtime.store.header import Header, read_header
from fireside.runtime.store.stored import Stamp

# How long a list waits for new files. Routers and chat front ends give up after 5 or 10 seconds.
PATIENCE_SECONDS = 2

log = logging.getLogger("fireside")


class FileFacts(Struct, frozen=True):
    """The defaults stand for a file that has not been read yet."""

    architecture: str = ""
    parameters: int = 0
    quant: str = ""
    # The context that it was trained for.
    context: int = 0
    embeds: bool = False

    @classmethod
    def of(cls, header: Header) -> "FileFacts":
        facts = header.architecture, header.parameters, header.quant
        return cls(*facts, header.context, header.embeds)


class SavedFacts(Struct):
    version: Literal[1]
    files: dict[str, tuple[Stamp | None, FileFacts]]


class FactsCache:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._file = cache_dir() / "model-facts.json"
        # Only that thread changes these.
        self._known: dict[str, tuple[Stamp | None, FileFacts]] = {}
        self._damaged: set[tuple[Path, Stamp | None]] = set()
        self._is_loaded = False
        self._is_closed = False

    async def learn(self, models: Iterable[Resolved | None]) -> None:
        """Read the files that are new. If there are too many, the reading goes on unawaited."""
        new = [model for model in models if model and not self._has(model)]
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                if new:
                    await asyncio.wrap_future(self._thread.submit(self._read, new))
        except TimeoutError:
            left = sum(not self._has(model) for model in new)
            log.info("%d new models are listed without details until their files are read", left)

    def get(self, model: Resolved) -> FileFacts | None:
        """None for a damaged file."""
        if self._has(model):
            return self._known[str(model.stored.path)][1]
        return None if (model.stored.path, model.stamp) in self._damaged else FileFacts()

    def close(self) -> None:
        """End the reading early, since the process cannot exit before its threads do."""
        self._is_closed = True

    def _has(self, model: Resolved) -> bool:
        known = self._known.get(str(model.stored.path))
        return known is not None and known[0] == model.stamp

    def _read(self, models: list[Resolved]) -> None:
        if not self._is_loaded:
            self._is_loaded = True
            with suppress(OSError, DecodeError, UnicodeDecodeError):
                self._known = json.decode(self._file.read_bytes(), type=SavedFacts).files
        has_learnt = False
        for model in models:
            if not self._has(model) and not self._is_closed:
                path = model.stored.path
                try:
                    self._known[str(path)] = model.stamp, FileFacts.of(read_header(path))
                    has_learnt = True
                except FiresideError:
                    self._damaged.add((path, model.stamp))
        if has_learnt:
            self._save()

    def _save(self) -> None:
        kept = {path: known for path, known in self._known.items() if os.access(path, os.F_OK)}
        # In a read-only home, the next server reads the headers again.
        with suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._file) as file:
                file.write(json.encode(SavedFacts(1, kept)))
