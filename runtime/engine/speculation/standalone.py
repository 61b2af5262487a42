"""A `DraftModel` that is a whole, smaller model of the target's family, with its own KV cache."""

from array import array
from collections.abc import Container

import numpy as np

from fireside.runtime.engine.cache.prefix import common_prefix_length
from fireside.runtime.engine.speculation.speculator import MAX_DRAFT_STEPS
from fireside.runtime.llama.backend import TOP_TWO, Backend, Feed, Rows, TokensBySlot, TopKLogits


class StandaloneDraftModel:
    """Its slots have the same ids as the target's."""

    def __init__(self, backend: Backend, vocab_size: int) -> None:
        """`vocab_size` counts the tokens that both models have."""
        self._backend = backend
        self._vocab_size = vocab_size
        # The tokens in each slot of its KV cache, earlier drafts included.
        self._cached = [array("q") for _ in range(backend.num_slots)]

    def clear_slot(self, slot: int) -> None:
        self._truncate(slot, 0)

    def set_eager_prefill(self, enabled: bool) -> None:
        """Do nothing: it reads no state of the target's, so it prefills only when it drafts."""

    def num_uncomputed_tokens(self, tokens_by_slot: TokensBySlot) -> dict[int, int]:
        # Cells go to slots in a fixed order, or sequences would keep evicting each other.
        lags, free_cells = {}, self._backend.num_cells
        for slot, tokens in tokens_by_slot.items():
            unseen = np.frombuffer(tokens[self._num_reusable(slot, tokens) :], np.int64)
            num_cells = len(tokens) + MAX_DRAFT_STEPS
            # It cannot read images, which are negative, nor tokens that only the target has.
            if num_cells <= free_cells and 0 <= unseen.min() <= unseen.max() < self._vocab_size:
                lags[slot] = len(unseen)
                free_cells -= num_cells
        return lags

    def predict(self, tokens_by_slot: TokensBySlot) -> Rows | None:
        for slot, tokens in tokens_by_slot.items():
            self._truncate(slot, self._num_reusable(slot, tokens))
        # Prefill each sequence until its tail fits in one last batch with the others' tails.
        batch_size = self._backend.max_batch_tokens
        max_tail = batch_size // len(tokens_by_slot)
        for slot, tokens in tokens_by_slot.items():
            while (start := len(self._cached[slot])) < len(tokens) - max_tail:
                end = min(start + batch_size, len(tokens) - 1)
                feed = Feed(slot, start, tokens[start:end].tolist(), 0)
                if self._decode([feed], tokens_by_slot) is None:
                    return None
        tails = {s: tokens[len(self._cached[s]) :].tolist() for s, tokens in tokens_by_slot.items()}
        return self._logits_after(tails)

    def extend(self, tokens: dict[int, int]) -> Rows | None:
        return self._logits_after({slot: [token] for slot, token in tokens.items()})

    def _num_reusable(self, slot: int, tokens: "array[int]") -> int:
        """Count a sequence's tokens that are cached, short of the last, whose logits are needed."""
        length = min(common_prefix_length(self._cached[slot], tokens), len(tokens) - 1)
        return length if length >= self._backend.shortest_resumable(slot) else 0

    def _logits_after(self, tails: dict[int, list[int]]) -> Rows | None:
        feeds = [Feed(slot, len(self._cached[slot]), tail, 1) for slot, tail in tails.items()]
        return self._decode(feeds, tails)

    def _decode(self, feeds: list[Feed], active_slots: Container[int]) -> Rows | None:
        """Run a batch, evicting inactive slots while the KV cache is full."""
        num_tokens = sum(len(feed.tokens) for feed in feeds)
        if not self._backend.reserve_memory([feed.slot for feed in feeds], num_tokens):
            return None
        while (logits := self._backend.decode(feeds, TOP_TWO)) is None:
            idle = [s for s, cached in enumerate(self._cached) if cached and s not in active_slots]
            if not idle:
                return None
            self._truncate(idle[0], 0)
        for feed in feeds:
            self._cached[feed.slot].extend(feed.tokens)
        if isinstance(logits, TopKLogits):
            # A token that the target lacks is replaced by any valid one: it is only a draft.
            return logits._replace(tokens=logits.tokens.clip(max=self._vocab_size - 1))
        return logits[:, : self._vocab_size]

    def _truncate(self, slot: int, length: int) -> None:
        del self._cached[slot][self._backend.truncate(slot, length) :]
