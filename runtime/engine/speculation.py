"""Guessing a reply's next tokens, as many as are likely to pay for their checking."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, Protocol

LEARNING_RATE = 0.08
# Guessing stops where the draft so far is less likely than this to be right.
FAINT = 0.1
# The share of a reply's time that a drafter may lose, in finding out whether it pays.
ALLOWANCE = 0.02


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

    def earn(self, seconds: float) -> None:
        """Hear what the large model saved, or lost, by this drafter, with its allowance."""


class Prices(NamedTuple):
    # The seconds that a right guess saves.
    saving: float
    # Seconds for the step with no guess in it, with one, and so on up to the most that fit.
    steps: list[float]

    def best_length(self, chances: Iterable[float], effort: float = 0.0) -> int:
        """The length that gains most, given the chance of being right up to each token."""
        best, best_gain, gain = 0, 0.0, self.steps[0]
        for length, (chance, step) in enumerate(zip(chances, self.steps[1:], strict=False), 1):
            gain += chance * self.saving - effort
            if gain - step > best_gain:
                best, best_gain = length, gain - step
        return best


class _Bet(NamedTuple):
    drafter: Drafter
    position: int
    guesses: list[Guess]
    # How many of them were fed.
    length: int
    saving: float


class Speculation:
    """The one rule for all drafters: draft the length whose expected saving most beats its cost."""

    def __init__(self, drafters: Sequence[Drafter]) -> None:
        # The chance that each drafter's next guess is right, before its grade is known.
        self._hopes = {drafter: max(drafter.odds) for drafter in drafters}
        self._open: list[_Bet] = []

    def draft(self, tokens: "array[int]", prices: Prices) -> list[int]:
        self._learn(tokens)
        for drafter in self._hopes:
            drafter.earn(ALLOWANCE * prices.saving)
            if draft := self._ask(drafter, tokens, prices):
                return draft
        return []

    def _ask(self, drafter: Drafter, tokens: "array[int]", prices: Prices) -> list[int]:
        most = len(prices.steps) - 1
        # A guess that takes time is made only in the hope that it pays. A free one is always made:
        # fed or not, the reply shows whether it was right, so odds that have fallen can rise again.
        if effort := drafter.cost(tokens):
            hope = self._hopes[drafter]
            most = prices.best_length((hope**length for length in range(1, most + 1)), effort)
        guesses: list[Guess] = []
        chances = [1.0]
        for guess in islice(drafter.guesses(tokens), most):
            guesses.append(guess)
            chances.append(chances[-1] * drafter.odds[guess.grade])
            if chances[-1] < FAINT:
                break
        if not guesses:
            return []
        length = prices.best_length(chances[1:])
        drafter.earn(prices.steps[0] - prices.steps[length])
        self._open.append(_Bet(drafter, len(tokens), guesses, length, prices.saving))
        return [guess.token for guess in guesses[:length]]

    def _learn(self, tokens: "array[int]") -> None:
        for drafter, position, guesses, length, saving in self._open:
            for index, (guess, token) in enumerate(zip(guesses, tokens[position:], strict=False)):
                right = guess.token == token
                drafter.odds[guess.grade] += LEARNING_RATE * (right - drafter.odds[guess.grade])
                self._hopes[drafter] += LEARNING_RATE * (right - self._hopes[drafter])
                if not right:
                    break
                if index < length:
                    drafter.earn(saving)
        self._open.clear()
