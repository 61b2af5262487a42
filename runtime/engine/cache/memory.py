"""Drop idle prefixes from RAM when they have long gone unused, or the machine needs the memory."""

import time
from collections.abc import Collection

from fireside.runtime.core import hardware
from fireside.runtime.engine.cache.prefix import Snapshot
from fireside.runtime.engine.cache.prefix_cache import PrefixCache
from fireside.runtime.engine.cache.slots import Slot
from fireside.runtime.llama.backend import Backend

# How long an unused prefix stays in RAM. A long one takes a CPU minutes to prefill again, but only
# seconds to read from disk.
MAX_IDLE_S, MAX_IDLE_ON_DISK_S = 3600, 300


class MemoryPolicy:
    """Call it only between steps, when every rejected draft has been dropped."""

    def __init__(self, backend: Backend, cache: PrefixCache) -> None:
        self._backend, self._cache = backend, cache
        # The cells in use when memory was last released, or None if a step has run since.
        self._num_cells: int | None = None

    def reserve(self, slots: Collection[int], num_tokens: int) -> bool:
        """Make sure of the RAM for a step, dropping idle prefixes for it. False if that fails."""
        self._num_cells = None
        while not self._backend.reserve_memory(slots, num_tokens):
            if not (prefixes := self._idle_prefixes()):
                return False
            self._cache.drop(prefixes[0])
        return True

    def trim(self) -> bool:
        """Drop the prefixes that should go, and release memory. False if nothing had changed."""
        for prefix in filter(self._has_expired, self._idle_prefixes()):
            self._cache.drop(prefix)
        released = self._cache.num_used_cells() != self._num_cells
        if released:
            self._backend.release_memory()
        # Yield well before the system would swap or kill. The newest prefix is likely a chat's.
        for prefix in self._idle_prefixes()[:-1]:
            if hardware.memory_headroom(swap=False) >= hardware.memory_reserve():
                break
            self._cache.drop(prefix)
            self._backend.release_memory()
            released = True
        self._num_cells = self._cache.num_used_cells()
        return released

    def _idle_prefixes(self) -> list[Slot | Snapshot]:
        """List the prefixes that hold RAM and that no request is using, the oldest first."""
        prefixes: list[Slot | Snapshot] = [*self._cache.snapshots]
        if self._backend.cache_in_ram:
            prefixes += [slot for slot in self._cache.slots if slot.tokens and not slot.busy]
        return sorted(prefixes, key=lambda prefix: prefix.released_at)

    def _has_expired(self, prefix: Slot | Snapshot) -> bool:
        idle_s = time.perf_counter() - prefix.released_at
        if idle_s > MAX_IDLE_S:
            return True
        return idle_s > MAX_IDLE_ON_DISK_S and self._cache.is_on_disk(prefix)
