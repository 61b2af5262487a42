"""The RAM that this process's KV caches hold: checked before they grow, and given back after.

A GPU's buffers are allocated whole, and none of this applies to them.
"""

from collections.abc import Iterable
from typing import Any

import llama_cpp
import numpy as np

from fireside.runtime.core import hardware
from fireside.runtime.llama.lazy_buffers import LazyBuffer, find_live_ranges

# Asking the system takes as long as a small model's step, so one answer covers this much growth.
CHECK_INTERVAL_BYTES = 16 * 2**20


class CacheMemory:
    """The lazy buffers of one context."""

    def __init__(self, context: Any, buffers: list[LazyBuffer], *, cpu_only: bool) -> None:
        self.buffers = buffers
        self._max_bytes = sum(buffer.num_bytes for buffer in buffers)
        # What the buffers hold. It is exact after `release`, and `reserve` adds an upper bound.
        self._held_bytes = 0
        self._context, self._cpu_only = context, cpu_only
        self._empty_state_bytes = llama_cpp.llama_state_get_size(context) if buffers else 0
        num_copies = 1 + llama_cpp.llama_n_rs_seq(context)
        self._token_bytes = sum(b.num_bytes // b.num_rows for b in buffers if not b.recurrent)
        self._slot_bytes = sum(
            b.num_bytes // b.num_rows * num_copies for b in buffers if b.recurrent
        )
        # The slots whose recurrent states have been counted since the last release.
        self._counted_slots: set[int] = set()
        # How much more may be taken without asking the system.
        self._allowance_bytes = 0

    @property
    def unused_bytes(self) -> int:
        return self._max_bytes - self._held_bytes

    def reserve(self, slots: Iterable[int], num_tokens: int) -> bool:
        """Count the memory that these slots take for more tokens, unless the machine lacks it."""
        new_slots = set(slots) - self._counted_slots
        fits = self.reserve_bytes(num_tokens * self._token_bytes + len(new_slots) * self._slot_bytes)
        if fits:
            self._counted_slots |= new_slots
        return fits

    def reserve_bytes(self, num_bytes: int) -> bool:
        num_bytes = min(num_bytes, self._max_bytes)
        if not self._can_grow(num_bytes):
            release_unused()
            if not self._can_grow(num_bytes):
                return False
        self._allowance_bytes -= num_bytes
        self._held_bytes = min(self._held_bytes + num_bytes, self._max_bytes)
        return True

    def release(self) -> None:
        """Give back the pages that no slot needs. Rejected drafts must have been rolled back."""
        if not self.buffers:
            return
        if self._cpu_only:
            ranges = find_live_ranges(self._context, self.buffers)
        else:
            # To find the live ranges would copy a GPU's whole cache, so wait until there are none.
            is_empty = llama_cpp.llama_state_get_size(self._context) == self._empty_state_bytes
            ranges = np.empty((0, 2), np.int64) if is_empty else None
        if ranges is not None:
            self._held_bytes = sum(buffer.release_except(ranges) for buffer in self.buffers)
            self._counted_slots.clear()

    def _can_grow(self, num_bytes: int) -> bool:
        if num_bytes > self._allowance_bytes:
            headroom_bytes = hardware.memory_headroom(swap=True)
            self._allowance_bytes = max(0, min(headroom_bytes, num_bytes + CHECK_INTERVAL_BYTES))
        return num_bytes <= self._allowance_bytes


# By native context.
_memories: dict[int, CacheMemory] = {}


def of(context: Any) -> CacheMemory:
    return _memories[context]


def track(context: Any, buffers: list[LazyBuffer], *, cpu_only: bool) -> None:
    """Keep account of a new context's buffers, until llama.cpp frees them."""
    _memories[context] = CacheMemory(context, buffers, cpu_only=cpu_only)
    for buffer in buffers:
        buffer.on_free = lambda: _memories.pop(context, None)


def release_unused() -> None:
    """Release the unused pages of every context: the model's, and its draft head's or model's."""
    for memory in _memories.values():
        memory.release()


def unused_bytes() -> int:
    """How much more RAM the caches of all contexts would take if they filled."""
    return sum(memory.unused_bytes for memory in _memories.values())
