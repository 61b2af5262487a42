"""The interfaces of drafters, which guess the tokens that the target model will generate next."""

from typing import NamedTuple, Protocol

from fireside.runtime.engine.cache.prefix import Scope
from fireside.runtime.llama.backend import TokensBySlot


class Draft:
    """One sequence's draft tokens, and how likely each is to be accepted.

    A drafter puts each token in a confidence bucket, such as the length of an n-gram match. The
    tokens of one bucket share an acceptance rate.
    """

    def __init__(self, acceptance_rates: list[float], max_tokens: int, min_prob: float) -> None:
        # The drafter's own list, by bucket. `Speculator` updates it in place.
        self.acceptance_rates = acceptance_rates
        self.tokens: list[int] = []
        self.buckets: list[int] = []
        # For each token, the probability that it and all before it are accepted. So the sum is the
        # expected number of accepted tokens.
        self.accept_probs: list[float] = []
        self._max_tokens, self._min_prob = max_tokens, min_prob

    def add(self, token: int, bucket: int) -> bool:
        """Append a token if it fits, and return whether another is worth drafting."""
        prob = self.acceptance_rates[bucket] * (self.accept_probs[-1] if self.accept_probs else 1.0)
        if len(self.tokens) < self._max_tokens:
            self.tokens.append(token)
            self.buckets.append(bucket)
            self.accept_probs.append(prob)
        return len(self.tokens) < self._max_tokens and prob >= self._min_prob


class CostEstimate(NamedTuple):
    """How long a model drafter would take to draft for a batch of sequences."""

    # The slots that it can draft for.
    slots: list[int]
    # One draft step, which adds a token to the draft of each of those slots.
    draft_step_s: float
    # Prefilling the tokens that the draft model has not yet seen. This is paid once.
    prefill_s: float


class Drafter(Protocol):
    def acceptance_rates(self, slot: int) -> list[float]:
        """The acceptance rate of each confidence bucket."""

    def draft(self, tokens_by_slot: TokensBySlot, drafts: dict[int, Draft]) -> None:
        """Extend each slot's draft, all in one batch, while `Draft.add` returns True."""


class LookupDrafter(Drafter, Protocol):
    """A drafter that takes negligible time, and whose drafts depend only on tokens."""

    def start_sequence(self, slot: int, scope: Scope | None) -> None:
        """Begin a new sequence in this slot. From now on its tokens are only appended to.

        Its drafts may draw on the other replies in its scope. With None, they draw on no others.
        """

    def forget(self) -> None:
        """Drop what it has learned from earlier replies."""


class ModelDrafter(Drafter, Protocol):
    """A drafter that runs a draft model, so that its own time must be weighed against its gain."""

    def estimate_cost(self, tokens_by_slot: TokensBySlot) -> CostEstimate: ...

    def clear_slot(self, slot: int) -> None:
        """Drop what the draft model has cached of a slot's earlier sequences."""

    def set_eager_prefill(self, enabled: bool) -> None:
        """Set whether the draft model prefills along with the target, before it must draft."""
