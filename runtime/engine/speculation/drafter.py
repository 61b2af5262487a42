"""What a drafter is: a source of tokens that the model is likely to say next."""

from typing import NamedTuple, Protocol

from fireside.runtime.llama.backend import Streams


class Draft:
    """One stream's draft tokens, each with the chance that it and all before it are accepted."""

    def __init__(self, acceptance: list[float], most: int, faint: float) -> None:
        # The drafter's acceptance rate for each grade of token. The rule corrects it as it learns.
        self.acceptance = acceptance
        self.tokens: list[int] = []
        self.grades: list[int] = []
        self.chances: list[float] = []
        self._most, self._faint = most, faint

    def add(self, token: int, grade: int) -> bool:
        """Add a token, and say whether another is worth drafting."""
        chance = self.acceptance[grade] * (self.chances[-1] if self.chances else 1.0)
        if len(self.tokens) < self._most:
            self.tokens.append(token)
            self.grades.append(grade)
            self.chances.append(chance)
        return len(self.tokens) < self._most and chance >= self._faint


class Quote(NamedTuple):
    """What drafting for some streams would cost, in seconds."""

    # The slots that the drafter can serve.
    slots: list[int]
    # For one more token in each of their drafts.
    round: float
    # Once, to prefill what the drafter has not yet seen.
    catch_up: float


class Drafter(Protocol):
    def acceptance(self, slot: int) -> list[float]:
        """The acceptance rate of each grade. Tokens of one grade are about equally often right."""

    def draft(self, streams: Streams, drafts: dict[int, Draft]) -> None:
        """Fill each of `drafts`, in one batch, for as long as `Draft.add` asks for more."""


class FreeDrafter(Drafter, Protocol):
    """One that takes no time to speak of, and whose drafts depend on nothing but the tokens."""

    def begin(self, slot: int) -> None:
        """A new reply starts in this slot. Its tokens only ever grow."""


class CostlyDrafter(Drafter, Protocol):
    def quote(self, streams: Streams) -> Quote: ...

    def forget(self, slot: int) -> None:
        """Drop what it holds of a slot's earlier streams."""

    def keep_up(self, wanted: bool) -> None:
        """Whether to spend time on following prompts, so as to be ready for their replies."""
