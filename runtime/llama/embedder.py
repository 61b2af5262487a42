"""An embedding model: texts in, unit vectors out, many to a batch."""

import threading
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import llama_cpp
import numpy as np
from msgspec import structs

from fireside.runtime.engine.backend import Feed
from fireside.runtime.errors import ContextOverflow, EngineError, InvalidRequest
from fireside.runtime.llama.context import Batch, open_context, succeeded
from fireside.runtime.llama.model import Model
from fireside.runtime.llama.plan import Plan
from fireside.runtime.llama.vocabulary import Vocabulary
from fireside.runtime.request import Embeddings


class Embedder:
    def __init__(self, model: Model, plan: Plan, vocabulary: Vocabulary) -> None:
        # Attention that looks both ways needs each input whole in one batch.
        self._plan = structs.replace(plan, pool=plan.ctx, batch=plan.ctx)
        self._pointer = open_context(model, self._plan, embeddings=True)
        if llama_cpp.llama_pooling_type(self._pointer) == llama_cpp.LLAMA_POOLING_TYPE_RANK:
            raise InvalidRequest(
                f"{model.name} is a reranker, which fireside cannot run",
                "use an embedding model, such as minilm",
            )
        self._trained = llama_cpp.llama_model_n_ctx_train(model.pointer)
        self._width = llama_cpp.llama_model_n_embd_out(model.pointer)
        self._batch = Batch(plan.ctx)
        self._vocabulary = vocabulary
        self._lock = threading.Lock()

    def embed(
        self, inputs: list[str | list[int]], truncate: bool, cancelled: threading.Event
    ) -> Embeddings:
        texts = [self._tokens(item, number, truncate) for number, item in enumerate(inputs, 1)]
        batches = takewhile(lambda _: not cancelled.is_set(), self._batches(texts))
        vectors = [vector for feeds in batches for vector in self._run(feeds)]
        return Embeddings(vectors, sum(map(len, texts)))

    def _tokens(self, item: str | list[int], number: int, truncate: bool) -> list[int]:
        vocabulary, ctx = self._vocabulary, self._plan.ctx
        tokens = (
            vocabulary.tokenize(item, special=False, wrap=True) if isinstance(item, str) else item
        )
        vocabulary.check(tokens)
        if not item or not tokens:
            raise InvalidRequest(f"input {number} is empty", "give each input some text")
        if len(tokens) <= ctx:
            return tokens
        if not truncate:
            larger = f", or pass --ctx {self._trained}" if ctx < self._trained else ""
            raise ContextOverflow(
                f"input {number} has {len(tokens):,} tokens, but the model has room for {ctx:,}",
                f"split the text, or ask for it to be truncated{larger}",
            )
        # The model was trained with its closing token in place.
        closing = tokens[-1:] if tokens[-1] in vocabulary.special else []
        return tokens[: ctx - len(closing)] + closing

    def _batches(self, texts: list[list[int]]) -> Iterator[list[Feed]]:
        feeds: list[Feed] = []
        size = 0
        for tokens in texts:
            if len(feeds) == self._plan.parallel or size + len(tokens) > self._plan.batch:
                yield feeds
                feeds, size = [], 0
            feeds.append(Feed(len(feeds), 0, tokens, len(tokens)))
            size += len(tokens)
        if feeds:
            yield feeds

    def _run(self, feeds: list[Feed]) -> list[list[float]]:
        # Held for one batch at a time, so that a large request does not hold up a small one.
        with self._lock:
            if memory := llama_cpp.llama_get_memory(self._pointer):
                llama_cpp.llama_memory_clear(memory, False)
            self._batch.fill(feeds)
            if not succeeded(llama_cpp.llama_decode(self._pointer, self._batch.native)):
                raise EngineError("the inputs did not fit in a batch", "please report this")
            rows: list[Any] = [
                llama_cpp.llama_get_embeddings_seq(self._pointer, feed.slot) for feed in feeds
            ]
            vectors = np.array([row[: self._width] for row in rows], np.float32)
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        result: list[list[float]] = vectors.tolist()
        return result
