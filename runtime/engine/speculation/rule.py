"""The one rule for all drafters: draft what measured time says will give most tokens a second."""

from fireside.runtime.engine.cache.prefix import Scope
from fireside.runtime.engine.speculation.drafter import (
    CostlyDrafter,
    Draft,
    FreeDrafter,
    Quote,
)
from fireside.runtime.engine.speculation.prices import Chances, Prices
from fireside.runtime.llama.backend import Streams

# The most tokens in a draft, and in one that takes a round of a costly drafter for each.
MAX_DRAFT, MAX_ROUNDS = 31, 8
# Drafting stops where the draft so far is less likely than this to be accepted.
FAINT = 0.1
LEARNING_RATE = 0.08
# A costly drafter's overall acceptance rate decides whether it is asked at all, so it moves slowly.
FIRST_HOPE, HOPE_RATE = 0.75, 0.03
# The share of decode time that a costly drafter may lose, in finding out whether it pays.
ALLOWANCE = 0.015
# A catch-up is expected to serve this many steps.
HORIZON = 50
# Savings count up to the time of this many steps, so that old gains do not cover new losses.
RESERVE = 50


class Speculation:
    """It owns all that is learnt about drafts. A wrong draft costs time, and changes no reply."""

    def __init__(self, free: FreeDrafter, costly: CostlyDrafter | None = None) -> None:
        self._free, self._costly = free, costly
        self._seeded: set[int] = set()
        # That of each slot's last reply.
        self._scopes: dict[int, Scope] = {}
        # Drafts that the replies have yet to prove right or wrong: the slot's length when each was
        # made, and whether by the costly drafter. One that was not fed teaches just as much.
        self._open: dict[int, list[tuple[int, Draft, bool]]] = {}
        self._hope = FIRST_HOPE
        # Seconds that the costly drafter has saved, less those of its catch-ups. Short replies to
        # long prompts may never repay those, and while this is negative it starts no new one.
        self._balance = 0.0
        # Seconds of the allowance saved up for a trial, while it is not expected to pay.
        self._purse = 0.0

    def begin(self, slot: int, scope: Scope, seeded: bool) -> None:
        """A reply starts in this slot."""
        if self._costly and self._scopes.get(slot, scope) != scope:
            # The time that its catch-up takes would tell how far two callers' prompts agree.
            self._costly.forget(slot)
        self._scopes[slot] = scope
        self._free.begin(slot)
        self._open[slot] = []
        # A costly drafter's use follows the clock, and a seeded reply must not.
        self._seeded = self._seeded | {slot} if seeded else self._seeded - {slot}

    def drafts(
        self, streams: Streams, most: dict[int, int], prices: Prices
    ) -> dict[int, list[int]]:
        """The tokens to feed after each stream's own: at most `most` for each slot."""
        self._learn(streams)
        most = {slot: min(MAX_DRAFT, prices.room, count) for slot, count in most.items()}
        streams = {slot: tokens for slot, tokens in streams.items() if most[slot] > 0}
        drafts = self._ask(self._free, streams, most, FAINT)
        chosen = prices.best({slot: draft.chances for slot, draft in drafts.items()})
        if self._costly:
            unseeded = {
                slot: tokens for slot, tokens in streams.items() if slot not in self._seeded
            }
            bought, effort = self._buy(self._costly, unseeded, most, prices, chosen)
            for slot, draft in bought.items():
                if sum(draft.chances) > sum(chosen.get(slot, ())):
                    drafts[slot] = draft
            if bought:
                chosen = prices.best({slot: d.chances for slot, d in drafts.items()}, effort)
        return {slot: drafts[slot].tokens[: len(chances)] for slot, chances in chosen.items()}

    def _buy(
        self,
        drafter: CostlyDrafter,
        streams: Streams,
        most: dict[int, int],
        prices: Prices,
        free: Chances,
    ) -> tuple[dict[int, Draft], float]:
        """The costly drafter's drafts, if they should beat the `free` ones, and their seconds."""
        quote = drafter.quote(streams)
        if not quote.slots:
            return {}, 0.0
        rounds, rate = self._best_rounds(quote, prices, free)
        step = prices.steps[len(prices.certain)]
        if len(prices.certain) == 1 and not free:
            drafter.keep_up(rounds > 0)
        if self._balance < 0:
            self._balance += ALLOWANCE * step
            if quote.catch_up:
                return {}, 0.0
        if rounds:
            gain = step * (1 - prices.rate(free) / rate)
            self._balance = min(self._balance + gain - quote.catch_up, RESERVE * step)
        else:
            self._purse += ALLOWANCE * step * (self._balance >= 0)
            if self._purse < quote.round + quote.catch_up:
                return {}, 0.0
            self._purse, rounds = 0.0, 1
        # Below this chance, the next round is expected to cost more than it brings.
        faint = max(FAINT, quote.round * rate / self._hope / len(quote.slots))
        served = {slot: streams[slot] for slot in quote.slots}
        drafts = self._ask(
            drafter, served, {slot: min(rounds, most[slot]) for slot in served}, faint
        )
        return drafts, quote.round * max(
            (len(draft.tokens) for draft in drafts.values()), default=0
        )

    def _best_rounds(self, quote: Quote, prices: Prices, free: Chances) -> tuple[int, float]:
        """How many rounds promise the highest rate, perhaps none, and that rate."""
        best, best_rate = 0, prices.rate(free)
        hoped: list[float] = []
        for rounds in range(1, MAX_ROUNDS + 1):
            hoped = [*hoped, self._hope**rounds]
            chances = free | {slot: max(hoped, free.get(slot, []), key=sum) for slot in quote.slots}
            if hoped[-1] < FAINT or sum(map(len, chances.values())) > prices.room:
                break
            rate = prices.rate(chances, rounds * quote.round + quote.catch_up / HORIZON)
            if rate > best_rate:
                best, best_rate = rounds, rate
        return best, best_rate

    def _ask(
        self,
        drafter: FreeDrafter | CostlyDrafter,
        streams: Streams,
        most: dict[int, int],
        faint: float,
    ) -> dict[int, Draft]:
        drafts = {slot: Draft(drafter.acceptance(slot), most[slot], faint) for slot in streams}
        drafter.draft(streams, drafts)
        drafts = {slot: draft for slot, draft in drafts.items() if draft.tokens}
        for slot, draft in drafts.items():
            self._open[slot].append((len(streams[slot]), draft, drafter is self._costly))
        return drafts

    def _learn(self, streams: Streams) -> None:
        for slot, tokens in streams.items():
            for start, draft, costly in self._open[slot]:
                said = tokens[start:]
                for drafted, grade, token in zip(draft.tokens, draft.grades, said, strict=False):
                    right = drafted == token
                    draft.acceptance[grade] += LEARNING_RATE * (right - draft.acceptance[grade])
                    if costly:
                        self._hope += HOPE_RATE * (right - self._hope)
                    if not right:
                        break
            self._open[slot].clear()
