"""An embedding model or a reranker: one pooled row for each sequence, many to a batch."""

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
from fireside.runtime.llama.backend import Feed
from fireside.runtime.llama.context import Batch
from fireside.runtime.llama.model import Model
from fireside.runtime.llama.native import open_context, succeeded
from fireside.runtime.llama.segments import Segments
from fireside.runtime.store.header import Header


class Encoded(NamedTuple):
    """One input, whole."""

    tokens: list[int]
    # How many of its last tokens are BERT's second segment.
    second: int = 0
    truncated: bool = False


class Embedder:
    def __init__(self, model: Model, plan: Plan, header: Header) -> None:
        ranks = header.reranks
        # Attention that looks both ways needs each input whole in one batch.
        self._plan = structs.replace(plan, pool=plan.ctx, batch=plan.ctx)
        self._pointer = open_context(model, self._plan, embeddings=True, ranks=ranks)
        width = llama_cpp.llama_model_n_cls_out if ranks else llama_cpp.llama_model_n_embd_out
        self.width: int = width(model.pointer)
        self._batch = Batch(plan.ctx)
        self._segments = Segments.of(header)
        self._lock = threading.Lock()

    def pooled(self, inputs: list[Encoded], cancelled: threading.Event) -> NDArray[np.float32]:
        """A row of `width` numbers for each input. Once cancelled, it gives fewer."""
        batches = takewhile(lambda _: not cancelled.is_set(), self._batches(inputs))
        return np.concatenate([np.empty((0, self.width), np.float32), *map(self._run, batches)])

    def _batches(self, inputs: list[Encoded]) -> Iterator[list[Encoded]]:
        batch: list[Encoded] = []
        size = 0
        for item in inputs:
            if len(batch) == self._plan.parallel or size + len(item.tokens) > self._plan.batch:
                yield batch
                batch, size = [], 0
            batch.append(item)
            size += len(item.tokens)
        if batch:
            yield batch

    def _run(self, batch: list[Encoded]) -> NDArray[np.float32]:
        feeds = [Feed(slot, 0, item.tokens, len(item.tokens)) for slot, item in enumerate(batch)]
        # Held for one batch at a time, so that a large request does not hold up a small one.
        with self._lock:
            if memory := llama_cpp.llama_get_memory(self._pointer):
                llama_cpp.llama_memory_clear(memory, False)
            self._batch.fill(feeds)
            native: Any = llama_cpp.llama_batch.from_buffer_copy(self._batch.native)
            if segments := self._segments:
                rows = np.concatenate([segments.rows(item.tokens, item.second) for item in batch])
                native.token = None
                native.embd = rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            if not succeeded(llama_cpp.llama_decode(self._pointer, native)):
                raise EngineError("the inputs did not fit in a batch", "please report this")
            pooled: list[Any] = [
                llama_cpp.llama_get_embeddings_seq(self._pointer, feed.slot) for feed in feeds
            ]
            return np.array([row[: self.width] for row in pooled], np.float32)
