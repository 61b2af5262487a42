"""A drafter that asks a small model what comes next."""

import math
import time
from array import array
from collections.abc import Iterator

from fireside.runtime.engine.backend import Backend, Feed, Logits
from fireside.runtime.engine.pace import MIN_CHUNK, smoothed
from fireside.runtime.engine.prefix import common_length
from fireside.runtime.engine.sampler import likeliest
from fireside.runtime.engine.speculation import Drafter, Guess

# The cost of catching up with a reply is spread over this many guesses.
HORIZON = 100
# A guess's grade is how many of these its logit leads the runner-up's by.
LEADS = (1.0, 3.0)
# Savings count up to the time of this many guesses, so that old gains do not cover new losses.
RESERVE = 200


class DraftModel:
    """The small model. Each slot of the large one has a twin here, which catches up on demand."""

    def __init__(self, backend: Backend, vocabulary_size: int) -> None:
        self._backend = backend
        self._size = vocabulary_size
        # Each twin's tokens, the least recently used first.
        self._held = {slot: array("q") for slot in range(backend.slots)}
        # Twins share no cells. One that loses its own to another stays out for the rest of its
        # reply, or the two would take turns at reading everything again.
        self._ousted: set[int] = set()
        # Seconds to make a guess, and to read a token.
        self._writing = self._reading = 0.0
        # Seconds saved less seconds spent, over all replies. Each reply learns its odds afresh,
        # and without this each would pay again to find that the model does not help.
        self.balance = 0.0
        for count in (2 * MIN_CHUNK, 1):
            self._feed(0, [0] * count)
        self._cut(0, 0)
        # Timing it is part of loading, and must not leave the first reply in debt.
        self.balance = 0.0

    def drafter(self, slot: int) -> Drafter:
        self._ousted.discard(slot)
        return _Twin(self, slot)

    def cost(self, slot: int, tokens: "array[int]") -> float:
        if slot in self._ousted or len(tokens) >= self._backend.cells:
            return math.inf
        behind = len(tokens) - common_length(self._held[slot], tokens)
        return self._writing + self._reading * behind / HORIZON

    def earn(self, seconds: float) -> None:
        self.balance = min(self.balance + seconds, RESERVE * self._writing)

    def guesses(self, slot: int, tokens: "array[int]") -> Iterator[Guess]:
        kept = min(common_length(self._held[slot], tokens), len(tokens) - 1)
        self._cut(slot, kept if kept >= self._backend.reach(slot) else 0)
        unread = tokens[len(self._held[slot]) :].tolist()
        # Images, and tokens that only the large model has, mean nothing to this one.
        if not all(0 <= token < self._size for token in unread):
            return
        while (logits := self._feed(slot, unread)) is not None:
            best, scores = likeliest(logits[:, : self._size], 2)
            unread = [int(best[0, 0])]
            yield Guess(unread[0], sum(scores[0, 0] - scores[0, 1] > lead for lead in LEADS))

    def _feed(self, slot: int, tokens: list[int]) -> Logits | None:
        began = time.monotonic()
        held = self._held[slot] = self._held.pop(slot)
        logits = None
        for start in range(0, len(tokens), self._backend.max_tokens):
            chunk = tokens[start : start + self._backend.max_tokens]
            while (logits := self._backend.decode([Feed(slot, len(held), chunk, 1)])) is None:
                others = [twin for twin, its in self._held.items() if its and twin != slot]
                if not others:
                    return None
                self._ousted.add(others[0])
                self._cut(others[0], 0)
            held.extend(chunk)
        seconds = time.monotonic() - began
        self.balance -= seconds
        # After a right guess there are two tokens to feed: it, and the large model's next.
        if len(tokens) <= 2:
            self._writing = smoothed(self._writing, seconds)
        elif len(tokens) >= MIN_CHUNK:
            self._reading = smoothed(self._reading, seconds / len(tokens))
        return logits

    def _cut(self, slot: int, length: int) -> None:
        self._backend.cut(slot, length)
        del self._held[slot][length:]


class _Twin:
    def __init__(self, model: DraftModel, slot: int) -> None:
        self.odds = [0.35, 0.65, 0.9]
        self._model = model
        self._slot = slot
        self._joined = False

    def cost(self, tokens: "array[int]") -> float:
        # Once in, it stays in: catching up puts it in debt before it can have earned anything.
        self._joined |= self._model.balance >= 0
        return self._model.cost(self._slot, tokens) if self._joined else math.inf

    def earn(self, seconds: float) -> None:
        self._model.earn(seconds)

    def guesses(self, tokens: "array[int]") -> Iterator[Guess]:
        return self._model.guesses(self._slot, tokens)
