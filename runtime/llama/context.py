"""A model's KV pool, and the step that feeds it tokens and returns logits."""

import ctypes
import functools
from array import array
from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np

from fireside.runtime.core.errors import EngineError
from fireside.runtime.ipc.plan import DRAFT_ROWS, Plan
from fireside.runtime.llama.backend import Feed, Rows, Wanted
from fireside.runtime.llama.head import Head
from fireside.runtime.llama.library import view
from fireside.runtime.llama.model import Model
from fireside.runtime.llama.native import (
    load_state,
    open_context,
    save_state,
    state_size,
    succeeded,
)
from fireside.runtime.llama.shortlist import Outputs

# A saved state ends with its draft head's, if any, and then that part's size in this many bytes.
SIZE_BYTES = 8
_NO_WAY_BACK = EngineError("the model's cache could not be rolled back", "please report this")


class Batch:
    """A `llama_batch`, with NumPy views so that a step fills it in a few calls.

    llama.h deprecates it for `llama_batch_ext`, but that takes several ctypes calls per token.
    """

    def __init__(self, size: int) -> None:
        self.native = llama_cpp.llama_batch_init(size, 0, 1)
        self._tokens = view(self.native.token, size)
        self._positions = view(self.native.pos, size)
        self._outputs = view(self.native.logits, size)
        view(self.native.n_seq_id, size)[:] = 1
        # Each token points at its sequence id: aim those pointers into one array of ours.
        self._slots = np.zeros(size, np.int32)
        pointers = ctypes.cast(self.native.seq_id, ctypes.POINTER(ctypes.c_size_t))
        view(pointers, size)[:] = self._slots.ctypes.data + 4 * np.arange(size)

    def fill(self, feeds: Sequence[Feed]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        outputs: list[int] = []
        for feed in feeds:
            count = len(feed.tokens)
            tokens += feed.tokens
            positions += range(feed.position, feed.position + count)
            slots += [feed.slot] * count
            outputs += [0] * (count - feed.outputs) + [1] * feed.outputs
        size = self.native.n_tokens = len(tokens)
        self._tokens[:size] = tokens
        self._positions[:size] = positions
        self._slots[:size] = slots
        self._outputs[:size] = outputs


class Context:
    """The scheduler's `Backend`, on llama.cpp."""

    def __init__(self, model: Model, plan: Plan, adapters: dict[str, Any] | None = None) -> None:
        self.pointer = open_context(model, plan)
        self.slots = plan.parallel
        self.cells = plan.pool
        self.max_tokens: int = llama_cpp.llama_n_batch(self.pointer)
        self.max_outputs = plan.parallel + DRAFT_ROWS
        self.recurrent = model.recurrent
        self.undo: int = llama_cpp.llama_n_rs_seq(self.pointer)
        self.head: Head | None = None
        self.needs_checkpoints = model.recurrent or model.window > 0
        self._window = model.window
        self._memory: Any = llama_cpp.llama_get_memory(self.pointer)
        self._outputs = Outputs(self.pointer, self.max_outputs)
        self._batch = Batch(self.max_tokens)
        self._adapters = adapters or {}
        self._adapter = ""
        # Where the last step's feed began, and the state there, for drafts too long to undo.
        self._fallbacks: dict[int, tuple[int, memoryview]] = {}

    def warm_up(self) -> None:
        """Bring the weights into memory, so that the first step is not mistaken for a slow one."""
        self.decode([Feed(0, 0, [0], 1)])
        if self.head:
            self.head.predict({0: array("q", [0, 0])})
        self.cut(0, 0)

    def use_adapter(self, name: str) -> None:
        # A change rebuilds the library's graph, so make none that is not needed.
        if name != self._adapter:
            chosen = [self._adapters[name]] if name else []
            adapters = (llama_cpp.llama_adapter_lora_p_ctypes * len(chosen))(*chosen)
            scales: Any = (ctypes.c_float * 1)(1.0)
            llama_cpp.llama_set_adapters_lora(self.pointer, adapters, len(chosen), scales)
            self._adapter = name

    def decode(self, feeds: Sequence[Feed], wanted: Wanted | None = None) -> Rows | None:
        self._fallbacks = {
            feed.slot: (feed.position, save_state(self.pointer, feed.slot, partial=True))
            for feed in feeds
            if self.recurrent and feed.draft and len(feed.tokens) > self.undo + 1
        }
        if self.head:
            self.head.before_step(feeds)
        self._batch.fill(feeds)
        count = sum(feed.outputs for feed in feeds)
        step = functools.partial(llama_cpp.llama_decode, self.pointer, self._batch.native)
        rows = self._outputs.of(step, count, wanted)
        if not count:
            # A GPU works on after the call returns, and the scheduler is timing this step.
            llama_cpp.llama_synchronize(self.pointer)
        if self.head and rows is not None:
            self.head.after_step(feeds)
        return rows

    def decode_image(self, slot: int, position: int, image: Any) -> bool:
        # An image of several batches can fill the pool half-way, and must then be taken out.
        partial = image.cells > self.max_tokens
        before = self.save(slot, checkpoint=True) if partial and self.needs_checkpoints else None
        if succeeded(image.decode(self.pointer, slot, position, self.max_tokens)):
            if self.head:
                self.head.pass_over(slot, position + image.length)
            return True
        if partial and not self.resume(slot, slot, position, before):
            raise _NO_WAY_BACK
        return False

    def cut(self, slot: int, length: int) -> int:
        if (fallback := self._fallbacks.pop(slot, None)) and length:
            length, state = fallback
            if not load_state(self.pointer, slot, state, partial=True):
                raise _NO_WAY_BACK
        self._remove(slot, length)
        if self.head:
            self.head.cut(slot, length)
        return length

    def shortest_resumable(self, slot: int) -> int:
        if self.recurrent:
            return int(llama_cpp.llama_memory_seq_pos_max(self._memory, slot)) + 1
        oldest = llama_cpp.llama_memory_seq_pos_min(self._memory, slot) if self._window else 0
        return oldest + self._window - 1 if oldest > 0 else 0

    def shortest_resumable_saved(self, length: int) -> int:
        # A saved state holds only the last window.
        return length if self.recurrent or 0 < self._window < length else 0

    def resume(self, source: int, target: int, length: int, checkpoint: memoryview | None) -> bool:
        state, heads = (None, None) if checkpoint is None else self._parts(checkpoint)
        forks = source != target
        if forks and state is None and self.undo:
            # The library cannot undo a draft in a recurrent state that two slots share, and it
            # forgets an undo that is pending in one that it copies. So give each slot its own.
            state = save_state(self.pointer, source, partial=True)
        if forks:
            llama_cpp.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        if state is not None and not load_state(self.pointer, target, state, partial=True):
            return False
        self._remove(target, length)
        if self.head:
            self.head.resume(source, target, length, heads)
        if self._window and forks and state is None:
            # The library never recycles a window's cell that two slots share: give each its own.
            state = save_state(self.pointer, target, partial=True)
            return load_state(self.pointer, target, state, partial=True)
        return True

    def state_size(self, slot: int) -> int:
        return state_size(self.pointer, slot) + (self.head.state_size(slot) if self.head else 0)

    def save(self, slot: int, *, checkpoint: bool = False) -> memoryview:
        tail = b""
        if self.head:
            tail = self.head.save(slot, checkpoint=checkpoint)
            tail += len(tail).to_bytes(SIZE_BYTES)
        return save_state(self.pointer, slot, partial=checkpoint, tail=tail)

    def restore(self, slot: int, state: memoryview) -> bool:
        state, heads = self._parts(state)
        if not load_state(self.pointer, slot, state):
            return False
        if self.head and heads is not None:
            self.head.restore(slot, heads)
        return True

    def close(self) -> None:
        if self.head:
            self.head.close()
        self._outputs.close()
        llama_cpp.llama_free(self.pointer)

    def _remove(self, slot: int, length: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, length, -1):
            raise _NO_WAY_BACK

    def _parts(self, state: memoryview) -> tuple[memoryview, memoryview | None]:
        """The model's part of a saved state, and the head's."""
        if not self.head:
            return state, None
        start = len(state) - SIZE_BYTES - int.from_bytes(state[-SIZE_BYTES:])
        return state[:start], state[start:-SIZE_BYTES]
