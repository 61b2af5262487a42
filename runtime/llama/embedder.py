"""Run an embedding model or a reranker, which gives one pooled row for each input."""

import ctypes
import threading
from collections.abc import Iterator
from itertools import takewhile
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from fireside.runtime.core.errors import EngineError
from fireside.runtime.ipc.plan import Plan
from fireside.runtime.llama import cache_memory
from fireside.runtime.llama.backend import Feed, memory_full_error
from fireside.runtime.llama.context import Batch
from fireside.runtime.llama.context_ops import check_decode_status, open_context
from fireside.runtime.llama.model import Model
from fireside.runtime.llama.segments import SegmentEmbeddings
from fireside.runtime.store.header import Header


class TokenizedInput(NamedTuple):
    """One tokenized input."""

    tokens: list[int]
    # How many of its last tokens are BERT's second segment.
    second_segment_length: int = 0
    truncated: bool = False


class Embedder:
    def __init__(self, model: Model, plan: Plan, header: Header) -> None:
        reranks = header.reranks
        # Non-causal attention needs each input whole in one batch.
        self._plan = structs.replace(plan, kv_cells=plan.ctx, max_batch_tokens=plan.ctx)
        self._pointer = open_context(model, self._plan, embeddings=True, reranks=reranks)
        self._cache_memory = cache_memory.of(self._pointer)
        width = llama_cpp.llama_model_n_cls_out if reranks else llama_cpp.llama_model_n_embd_out
        self.width: int = width(model.pointer)
        self._batch = Batch(plan.ctx)
        self._segments = SegmentEmbeddings.from_header(header)
        self._lock = threading.Lock()

    def embed(
        self, inputs: list[TokenizedInput], cancelled: threading.Event
    ) -> NDArray[np.float32]:
        """Compute a row of `width` numbers for each input, or fewer rows if cancelled."""
        batches = takewhile(lambda _: not cancelled.is_set(), self._batches(inputs))
        try:
            return np.concatenate([np.empty((0, self.width), np.float32), *map(self._run, batches)])
        finally:
            with self._lock:
                self._clear_cache()
                self._cache_memory.release()

    def _clear_cache(self) -> None:
        # Only a decoder has one.
        if memory := llama_cpp.llama_get_memory(self._pointer):
            llama_cpp.llama_memory_clear(memory, False)

    def _batches(self, inputs: list[TokenizedInput]) -> Iterator[list[TokenizedInput]]:
        batch: list[TokenizedInput] = []
        num_tokens = 0
        for item in inputs:
            has_free_slot = len(batch) < self._plan.num_slots
            if not has_free_slot or num_tokens + len(item.tokens) > self._plan.max_batch_tokens:
                yield batch
                batch, num_tokens = [], 0
            batch.append(item)
            num_tokens += len(item.tokens)
        if batch:
            yield batch

    def _run(self, batch: list[TokenizedInput]) -> NDArray[np.float32]:
        feeds = [Feed(slot, 0, item.tokens, len(item.tokens)) for slot, item in enumerate(batch)]
        # Held for one batch at a time, so that a large request does not hold up a small one.
        with self._lock:
            self._clear_cache()
            num_tokens = sum(len(item.tokens) for item in batch)
            if not self._cache_memory.reserve(range(len(batch)), num_tokens):
                raise memory_full_error()
            self._batch.fill(feeds)
            native: Any = llama_cpp.llama_batch.from_buffer_copy(self._batch.native)
            if segments := self._segments:
                rows = np.concatenate(
                    [segments.embed(item.tokens, item.second_segment_length) for item in batch]
                )
                native.token = None
                native.embd = rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            if not check_decode_status(llama_cpp.llama_decode(self._pointer, native)):
                raise EngineError("the inputs did not fit in a batch", "please report this")
            pooled: list[Any] = [
                llama_cpp.llama_get_embeddings_seq(self._pointer, feed.slot) for feed in feeds
            ]
            return np.array([row[: self.width] for row in pooled], np.float32)
