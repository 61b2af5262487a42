"""A model's KV pool, and the step that feeds it tokens and returns logits."""

import ctypes
from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np

from fireside.runtime.engine.backend import Feed, Logits
from fireside.runtime.errors import EngineError
from fireside.runtime.llama.library import address, captured_log
from fireside.runtime.llama.model import Model, load_error
from fireside.runtime.llama.plan import DRAFT_ROWS, Plan

KV_TYPES = {"f16": llama_cpp.GGML_TYPE_F16, "q8_0": llama_cpp.GGML_TYPE_Q8_0}
NO_ROOM = 1
_NO_WAY_BACK = EngineError("the model's cache could not be rolled back", "please report this")


class Batch:
    """The library's batch, with NumPy views so that a step fills it in a few calls."""

    def __init__(self, size: int) -> None:
        self.native = llama_cpp.llama_batch_init(size, 0, 1)
        self._tokens = _view(self.native.token, size)
        self._positions = _view(self.native.pos, size)
        self._outputs = _view(self.native.logits, size)
        _view(self.native.n_seq_id, size)[:] = 1
        # Each token points at its sequence id: aim those pointers into one array of ours.
        self._slots = np.zeros(size, np.int32)
        pointers = ctypes.cast(self.native.seq_id, ctypes.POINTER(ctypes.c_size_t))
        _view(pointers, size)[:] = self._slots.ctypes.data + 4 * np.arange(size)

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


def open_context(model: Model, plan: Plan, *, embeddings: bool = False) -> Any:
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = plan.pool
    params.n_batch = params.n_ubatch = plan.batch
    params.n_seq_max = plan.parallel
    params.n_threads = params.n_threads_batch = plan.threads
    params.type_k = params.type_v = KV_TYPES[plan.kv_type]
    params.kv_unified = True
    # Window layers keep only their window; checkpoints give prefix reuse in far less memory.
    params.swa_full = False
    params.no_perf = True
    params.embeddings = embeddings
    params.n_outputs_max = 0 if embeddings else plan.parallel + DRAFT_ROWS
    params.n_outputs_max_per_seq = 0
    with captured_log() as log:
        pointer = llama_cpp.llama_init_from_model(model.pointer, params)
    if not pointer:
        raise load_error(model.name, log)
    return pointer


class Context:
    """The scheduler's `Backend`, on llama.cpp."""

    def __init__(self, model: Model, plan: Plan, adapters: dict[str, Any] | None = None) -> None:
        self.pointer = open_context(model, plan)
        self.slots = plan.parallel
        self.cells = plan.pool
        self.max_tokens: int = llama_cpp.llama_n_batch(self.pointer)
        self.max_outputs = plan.parallel + DRAFT_ROWS
        self.rolls_back = not model.recurrent
        self.needs_checkpoints = model.recurrent or model.window > 0
        self._window = model.window
        self._memory: Any = llama_cpp.llama_get_memory(self.pointer)
        self._width = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model.pointer))
        self._batch = Batch(self.max_tokens)
        self._adapters = adapters or {}
        self._adapter = ""

    def use_adapter(self, name: str) -> None:
        # A change rebuilds the library's graph, so make none that is not needed.
        if name != self._adapter:
            chosen = [self._adapters[name]] if name else []
            adapters = (llama_cpp.llama_adapter_lora_p_ctypes * len(chosen))(*chosen)
            scales: Any = (ctypes.c_float * 1)(1.0)
            llama_cpp.llama_set_adapters_lora(self.pointer, adapters, len(chosen), scales)
            self._adapter = name

    def decode(self, feeds: Sequence[Feed]) -> Logits | None:
        self._batch.fill(feeds)
        if not succeeded(llama_cpp.llama_decode(self.pointer, self._batch.native)):
            return None
        rows = sum(feed.outputs for feed in feeds)
        if not rows:
            # A GPU works on after the call returns, and the scheduler is timing this step.
            llama_cpp.llama_synchronize(self.pointer)
            return np.empty((0, self._width), np.float32)
        logits: Logits = _view(llama_cpp.llama_get_logits(self.pointer), rows * self._width)
        return logits.reshape(rows, self._width)

    def decode_image(self, slot: int, position: int, image: Any) -> bool:
        # An image of several batches can fill the pool half-way, and must then be taken out.
        partial = image.cells > self.max_tokens
        before = self.save(slot, checkpoint=True) if partial and self.needs_checkpoints else None
        if succeeded(image.decode(self.pointer, slot, position, self.max_tokens)):
            return True
        if partial and not self.resume(slot, slot, position, before):
            raise _NO_WAY_BACK
        return False

    def cut(self, slot: int, length: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, length, -1):
            raise _NO_WAY_BACK

    def reach(self, slot: int) -> int:
        if not self.rolls_back:
            return int(llama_cpp.llama_memory_seq_pos_max(self._memory, slot)) + 1
        oldest = llama_cpp.llama_memory_seq_pos_min(self._memory, slot) if self._window else 0
        return oldest + self._window - 1 if oldest > 0 else 0

    def saved_reach(self, length: int) -> int:
        # A saved state holds only the last window.
        return length if not self.rolls_back or 0 < self._window < length else 0

    def resume(self, source: int, target: int, length: int, checkpoint: memoryview | None) -> bool:
        if source != target:
            llama_cpp.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        if checkpoint is not None and not self.restore(target, checkpoint, checkpoint=True):
            return False
        self.cut(target, length)
        if self._window and source != target and checkpoint is None:
            # The library never recycles a window's cell that two slots share: give each its own.
            return self.restore(target, self.save(target, checkpoint=True), checkpoint=True)
        return True

    def state_size(self, slot: int) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self.pointer, slot, 0))

    def save(self, slot: int, *, checkpoint: bool = False) -> memoryview:
        flags = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if checkpoint else 0
        size = llama_cpp.llama_state_seq_get_size_ext(self.pointer, slot, flags)
        state = np.empty(size, np.uint8).data
        llama_cpp.llama_state_seq_get_data_ext(self.pointer, address(state), size, slot, flags)
        return state

    def restore(self, slot: int, state: memoryview, *, checkpoint: bool = False) -> bool:
        flags = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if checkpoint else 0
        read: int = llama_cpp.llama_state_seq_set_data_ext(
            self.pointer, address(state), len(state), slot, flags
        )
        return read > 0

    def close(self) -> None:
        llama_cpp.llama_free(self.pointer)


def succeeded(status: int) -> bool:
    """Whether a decode call found room. Any other failure leaves the cache in doubt."""
    if status not in (0, NO_ROOM):
        raise EngineError(
            f"the engine failed in a step (llama.cpp's status {status})",
            "try again; if memory is short, pass a smaller --ctx",
        )
    return status == 0


def _view(pointer: Any, count: int) -> Any:
    array_type = pointer._type_ * count
    memory = array_type.from_address(ctypes.addressof(pointer.contents))
    return np.frombuffer(memory, pointer._type_)
