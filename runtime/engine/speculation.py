"""Guessing a reply's next tokens, as many as are likely to pay for their checking."""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from fireside.runtime.engine.pace import Prices

MAX_DRAFT = 15
LEARNING_RATE = 0.1


class Guess(NamedTuple):
    token: int
    # An index into the drafter's `odds`: guesses of one grade are about equally often right.
    grade: int


class Drafter(Protocol):
    """A source of guesses for one reply."""

    # How often each grade of guess is right: a first estimate, which `Speculation` then corrects.
    odds: list[float]

    def cost(self, tokens: "array[int]") -> float:
        """The seconds that the next guess would take."""

    def guesses(self, tokens: "array[int]") -> Iterator[Guess]:
        """What may follow `tokens`, which only ever grow, worked out one guess at a time."""


class Speculation:
    """The one rule for all drafters: guess on while the expected saving beats the cost."""

    def __init__(self, drafters: Sequence[Drafter]) -> None:
        self._drafters = drafters
        # The chance that a drafter's next guess is right, before its grade is known.
        self._hopes = {drafter: max(drafter.odds) for drafter in drafters}
        self._open: list[tuple[Drafter, int, list[Guess]]] = []

    def draft(self, tokens: "array[int]", room: int, prices: Prices) -> list[int]:
        self._learn(tokens)
        for drafter in self._drafters:
            if draft := self._ask(drafter, tokens, min(room, MAX_DRAFT), prices):
                return draft
        return []

    def _ask(self, drafter: Drafter, tokens: "array[int]", room: int, prices: Prices) -> list[int]:
        guesses = drafter.guesses(tokens)
        effort = drafter.cost(tokens)
        # A free guess is always worth a look, which is how odds that have fallen can rise again.
        hope = self._hopes[drafter] if effort else 1.0
        made: list[Guess] = []
        draft: list[int] = []
        expected = prices.saving
        while len(draft) < room and expected * hope > prices.cost + effort:
            if not (guess := next(guesses, None)):
                break
            made.append(guess)
            expected *= drafter.odds[guess.grade]
            if expected <= prices.cost:
                # It is not fed, but the reply will still show whether it was right.
                break
            draft.append(guess.token)
        if made:
            self._open.append((drafter, len(tokens), made))
        return draft

    def _learn(self, tokens: "array[int]") -> None:
        for drafter, position, guesses in self._open:
            for guess, token in zip(guesses, tokens[position : position + MAX_DRAFT], strict=False):
                right = guess.token == token
                drafter.odds[guess.grade] += LEARNING_RATE * (right - drafter.odds[guess.grade])
                self._hopes[drafter] += LEARNING_RATE * (right - self._hopes[drafter])
                if not right:
                    break
        self._open.clear()
