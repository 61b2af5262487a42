"""The RAM that this process's KV caches hold: checked before they grow, and given back after.

A GPU's buffers are allocated whole, and none of this applies to them.
"""

import time
from collections.abc import Iterable
from typing import Any

import llama_cpp

from fireside.runtime.core import hardware
from fireside.runtime.llama.lazy_buffers import NO_RANGES, Allocation, find_live_ranges

# Asking the system for its free memory takes as long as a tiny model's step.
CHECK_INTERVAL_S = 0.1


class CacheMemory:
    """The lazy buffers of one context."""

    def __init__(self, context: Any, allocation: Allocation, *, cpu_only: bool) -> None:
        self.buffers = buffers = allocation.buffers
        self._context = context
        # Finding the live ranges would copy any other buffer, such as a GPU's.
        self._is_all_lazy = cpu_only and not allocation.has_unknown_buffers
        self._max_bytes = sum(buffer.num_bytes for buffer in buffers)
        # What the buffers hold: found by `release`, and then raised by `reserve`.
        self._held_bytes = 0
        self._empty_state_bytes = llama_cpp.llama_state_get_size(context) if buffers else 0
        self._token_bytes = sum(buffer.row_bytes for buffer in buffers if not buffer.recurrent)
        state_bytes = sum(buffer.row_bytes for buffer in buffers if buffer.recurrent)
        self._slot_bytes = state_bytes * (1 + llama_cpp.llama_n_rs_seq(context))
        # The slots whose recurrent states have been counted since the last release.
        self._counted_slots: set[int] = set()
        # What the system last said, less what has been reserved since.
        self._headroom_bytes, self._checked_at = 0, 0.0

    @property
    def unused_bytes(self) -> int:
        return self._max_bytes - self._held_bytes

    def reserve(self, slots: Iterable[int], num_tokens: int) -> bool:
        """Count the memory that these slots take for more tokens, unless the machine lacks it."""
        new_slots = set(slots) - self._counted_slots
        num_bytes = num_tokens * self._token_bytes + len(new_slots) * self._slot_bytes
        if fits := self.reserve_bytes(num_bytes):
            self._counted_slots |= new_slots
        return fits

    def reserve_bytes(self, num_bytes: int) -> bool:
        num_bytes = min(num_bytes, self._max_bytes)
        if num_bytes and not self._can_grow(num_bytes):
            release_unused()
            if not self._can_grow(num_bytes):
                return False
        self._headroom_bytes -= num_bytes
        self._held_bytes = min(self._held_bytes + num_bytes, self._max_bytes)
        return True

    def release(self) -> None:
        """Give back the pages that no slot needs. Rejected drafts must have been rolled back."""
        if not self.buffers:
            return
        live_bytes = llama_cpp.llama_state_get_size(self._context) - self._empty_state_bytes
        ranges = None if live_bytes else NO_RANGES
        if live_bytes and self._is_all_lazy:
            ranges = find_live_ranges(self._context, self.buffers)
        if ranges is None:
            # Freed cells are the first to be used again, so their pages do not add up.
            self._held_bytes = min(self._held_bytes, max(0, live_bytes))
        else:
            self._held_bytes = sum(buffer.release_except(ranges) for buffer in self.buffers)
            self._counted_slots.clear()

    def _can_grow(self, num_bytes: int) -> bool:
        now = time.perf_counter()
        if num_bytes > self._headroom_bytes or now >= self._checked_at + CHECK_INTERVAL_S:
            self._headroom_bytes, self._checked_at = hardware.memory_headroom(swap=True), now
        return num_bytes <= self._headroom_bytes


# By native context.
_memories: dict[int, CacheMemory] = {}


def of(context: Any) -> CacheMemory:
    return _memories[context]


def track(context: Any, allocation: Allocation, *, cpu_only: bool) -> None:
    """Keep account of a new context's buffers, until llama.cpp frees them."""
    _memories[context] = CacheMemory(context, allocation, cpu_only=cpu_only)
    for buffer in allocation.buffers:
        buffer.on_free = lambda: _memories.pop(context, None)


def release_unused() -> None:
    """Release the unused pages of every context: the model's, and its draft head's or model's."""
    for memory in _memories.values():
        memory.release()


def unused_bytes() -> int:
    """How much more RAM the caches of all contexts would take if they filled."""
    return sum(memory.unused_bytes for memory in _memories.values())
