"""Drop idle prefixes from RAM when the machine needs the memory, or the disk has long had them."""

import time
from collections.abc import Collection

from fireside.runtime.core import hardware
from fireside.runtime.engine.cache.prefix import Snapshot
from fireside.runtime.engine.cache.prefix_cache import PrefixCache
from fireside.runtime.engine.cache.slots import Slot
from fireside.runtime.llama.backend import Backend

# How long an unused prefix stays in RAM if the disk has it too. Any other stays until memory is
# short, since a CPU can take minutes to prefill it again.
MAX_IDLE_ON_DISK_S = 300


class MemoryPolicy:
    """Call it only between steps, when every rejected draft has been dropped."""

    def __init__(self, backend: Backend, cache: PrefixCache) -> None:
        self._backend, self._cache = backend, cache
        # The cells in use when memory was last released, or None if a step has run since.
        self._num_cells: int | None = None

    def reserve(self, slots: Collection[int], num_tokens: int, *, optional: bool = False) -> bool:
        """Make sure of the RAM for a step, dropping idle prefixes for it. False if that fails.

        An `optional` step drops none, and takes no memory that `trim` would want back.
        """
        self._num_cells = None
        if optional and self._backend.cache_in_ram and _is_memory_short():
            return False
        while not self._backend.reserve_memory(slots, num_tokens):
            if optional or not (prefixes := self._idle_prefixes()):
                return False
            self._cache.drop(prefixes[0])
        return True

    def trim(self) -> bool:
        """Drop the prefixes that should go, and release memory. False if nothing had changed."""
        expired = [prefix for prefix in self._idle_prefixes() if self._has_expired(prefix)]
        for prefix in expired:
            self._cache.drop(prefix)
        released = bool(expired) or self._cache.num_used_cells() != self._num_cells
        if released:
            self._backend.release_memory()
        # The newest prefix is kept, since it is likely that of a chat in progress.
        for prefix in self._idle_prefixes()[:-1]:
            if not _is_memory_short():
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
        return idle_s > MAX_IDLE_ON_DISK_S and self._cache.is_on_disk(prefix)


def _is_memory_short() -> bool:
    """Whether the system is near to swapping, which is well before a request would be refused."""
    return hardware.memory_headroom(swap=False) < hardware.memory_reserve()
