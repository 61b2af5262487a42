"""A small model of the same family as a `Predictor`. Its slots follow the large model's."""

from array import array
from collections.abc import Container

import numpy as np

from fireside.runtime.engine.cache.prefix import common_length
from fireside.runtime.engine.speculation.rule import MAX_ROUNDS
from fireside.runtime.llama.backend import BEST_TWO, Backend, Feed, Rows, Shortlist, Streams


class SmallModel:
    def __init__(self, backend: Backend, vocabulary_size: int) -> None:
        """`vocabulary_size` counts the tokens that both models have."""
        self._backend = backend
        self._size = vocabulary_size
        self._held = [array("q") for _ in range(backend.slots)]

    def forget(self, slot: int) -> None:
        self._cut(slot, 0)

    def keep_up(self, wanted: bool) -> None:
        """It needs nothing from the large model's steps, and catches up when it is asked."""

    def lags(self, streams: Streams) -> dict[int, int]:
        # The same streams must win its cells each time, or they would keep evicting each other.
        lags, room = {}, self._backend.cells
        for slot, tokens in streams.items():
            unseen = np.frombuffer(tokens[self._kept(slot, tokens) :], np.int64)
            # Images, and tokens that only the large model has, mean nothing to this one.
            if len(tokens) + MAX_ROUNDS <= room and 0 <= unseen.min() <= unseen.max() < self._size:
                lags[slot] = len(unseen)
                room -= len(tokens) + MAX_ROUNDS
        return lags

    def predict(self, streams: Streams) -> Rows | None:
        # Each stream's last feed shares one step with the others'.
        share = self._backend.max_tokens // len(streams)
        for slot, tokens in streams.items():
            self._cut(slot, self._kept(slot, tokens))
        for slot, tokens in streams.items():
            while (at := len(self._held[slot])) < len(tokens) - share:
                end = min(at + self._backend.max_tokens, len(tokens) - 1)
                if self._decode([Feed(slot, at, tokens[at:end].tolist(), 0)], streams) is None:
                    return None
        return self._last(
            {s: tokens[len(self._held[s]) :].tolist() for s, tokens in streams.items()}
        )

    def extend(self, tokens: dict[int, int]) -> Rows | None:
        return self._last({slot: [token] for slot, token in tokens.items()})

    def _kept(self, slot: int, tokens: "array[int]") -> int:
        kept = min(common_length(self._held[slot], tokens), len(tokens) - 1)
        return kept if kept >= self._backend.shortest_resumable(slot) else 0

    def _last(self, tails: dict[int, list[int]]) -> Rows | None:
        feeds = [Feed(slot, len(self._held[slot]), tail, 1) for slot, tail in tails.items()]
        return self._decode(feeds, tails)

    def _decode(self, feeds: list[Feed], in_use: Container[int]) -> Rows | None:
        while (logits := self._backend.decode(feeds, BEST_TWO)) is None:
            others = [slot for slot, held in enumerate(self._held) if held and slot not in in_use]
            if not others:
                return None
            self._cut(others[0], 0)
        for feed in feeds:
            self._held[feed.slot].extend(feed.tokens)
        if isinstance(logits, Shortlist):
            # In place of a token that the large model lacks, any other will do for a draft.
            return logits._replace(tokens=logits.tokens.clip(max=self._size - 1))
        return logits[:, : self._size]

    def _cut(self, slot: int, length: int) -> None:
        del self._held[slot][self._backend.cut(slot, length) :]
