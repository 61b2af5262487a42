"""Decide which drafters to run and how many of their tokens to verify, from measured times."""

from fireside.runtime.engine.cache.prefix import Scope
from fireside.runtime.engine.speculation.cost_model import AcceptProbs, CostModel
from fireside.runtime.engine.speculation.drafter import (
    CostEstimate,
    Draft,
    Drafter,
    LookupDrafter,
    ModelDrafter,
)
from fireside.runtime.llama.backend import TokensBySlot

MAX_DRAFT_TOKENS = 31
# A model drafter takes one draft step for each token, so its drafts are shorter.
MAX_DRAFT_STEPS = 8
# A draft ends once the probability that all of it is accepted falls below this.
MIN_ACCEPT_PROB = 0.1
# The weight of a new outcome in the moving average of a bucket's acceptance rate.
BUCKET_EMA_WEIGHT = 0.08
# The model drafter's overall acceptance rate decides whether it runs at all, so it moves slowly.
PRIOR_ACCEPTANCE_RATE = 0.75
OVERALL_EMA_WEIGHT = 0.03
# The fraction of decode time that may go on a model drafter that is not expected to help.
EXPLORATION_FRACTION = 0.015
# The draft model's prefill time is spread over this many decode steps, to compare it with its gain.
PREFILL_AMORTIZATION_STEPS = 50
# Time saved is capped at this many decode steps, so that old gains do not hide new losses.
MAX_SAVED_STEPS = 50


class Speculator:
    """Proposes each step's draft tokens, and learns acceptance rates from the outcome."""

    def __init__(
        self, lookup_drafter: LookupDrafter, model_drafter: ModelDrafter | None = None
    ) -> None:
        self._lookup_drafter, self._model_drafter = lookup_drafter, model_drafter
        self._seeded_slots: set[int] = set()
        # The cache scope of each slot's latest sequence.
        self._scopes: dict[int, Scope] = {}
        # Each slot's drafts that are yet to be compared with the generated tokens: the position at
        # which the draft starts, the draft, and whether the model drafter made it. Drafts that were
        # never fed to the target are here too, since they measure acceptance just as well.
        self._unscored: dict[int, list[tuple[int, Draft, bool]]] = {}
        self._model_acceptance_rate = PRIOR_ACCEPTANCE_RATE
        # The model drafter's estimated savings, less the time of its prefills. Short replies to
        # long prompts may never make up for those, so while this is negative it starts no prefill.
        self._estimated_gain_s = 0.0
        # Grows while the model drafter is not expected to help, until it covers one draft step.
        self._exploration_budget_s = 0.0

    def start_sequence(self, slot: int, scope: Scope, seeded: bool) -> None:
        if self._model_drafter and self._scopes.get(slot, scope) != scope:
            # Otherwise the draft model's prefill time would reveal how much of another caller's
            # prompt this one shares.
            self._model_drafter.clear_slot(slot)
        self._scopes[slot] = scope
        self._unscored[slot] = []
        # Whether the model drafter runs depends on timing, and a batch's shape changes its
        # rounding. So a seeded sequence, which must be reproducible, gets lookup drafts only,
        # and those from its own tokens.
        self._lookup_drafter.start_sequence(slot, None if seeded else scope)
        if seeded:
            self._seeded_slots.add(slot)
        else:
            self._seeded_slots.discard(slot)

    def forget(self) -> None:
        """Drop the n-gram counts of earlier replies."""
        self._lookup_drafter.forget()

    def propose(
        self, tokens_by_slot: TokensBySlot, max_tokens: dict[int, int], costs: CostModel
    ) -> dict[int, list[int]]:
        """Return each slot's draft tokens for the next step: at most its `max_tokens`."""
        self._update_acceptance_rates(tokens_by_slot)
        limit = min(MAX_DRAFT_TOKENS, costs.max_draft_tokens)
        max_tokens = {slot: min(limit, count) for slot, count in max_tokens.items()}
        eligible = {slot: tokens for slot, tokens in tokens_by_slot.items() if max_tokens[slot] > 0}
        drafts = self._run_drafter(self._lookup_drafter, eligible, max_tokens, MIN_ACCEPT_PROB)
        chosen = costs.trim_drafts(_accept_probs(drafts))
        if self._model_drafter:
            unseeded = {s: tokens for s, tokens in eligible.items() if s not in self._seeded_slots}
            model_drafts, drafting_s = self._maybe_run_model_drafter(
                self._model_drafter, unseeded, max_tokens, costs, chosen
            )
            for slot, draft in model_drafts.items():
                if sum(draft.accept_probs) > sum(chosen.get(slot, ())):
                    drafts[slot] = draft
            if model_drafts:
                chosen = costs.trim_drafts(_accept_probs(drafts), drafting_s)
        return {slot: drafts[slot].tokens[: len(probs)] for slot, probs in chosen.items()}

    def _maybe_run_model_drafter(
        self,
        drafter: ModelDrafter,
        tokens_by_slot: TokensBySlot,
        max_tokens: dict[int, int],
        costs: CostModel,
        lookup_drafts: AcceptProbs,
    ) -> tuple[dict[int, Draft], float]:
        """Run the model drafter if it should beat the lookup drafts, or if it is time to explore.

        Returns its drafts, perhaps none, and the estimated seconds that they took.
        """
        estimate = drafter.estimate_cost(tokens_by_slot)
        if not estimate.slots:
            return {}, 0.0
        num_steps, throughput = self._best_num_draft_steps(estimate, costs, lookup_drafts)
        num_seqs = len(costs.num_uncomputed)
        # Eager prefill is switched by the drafter's best case: one sequence, no lookup draft.
        if num_seqs == 1:
            best_case_steps = num_steps or self._best_num_draft_steps(estimate, costs, {})[0]
            drafter.set_eager_prefill(best_case_steps > 0)

        plain_step_s = costs.step_s[num_seqs]
        if self._estimated_gain_s < 0:
            # Each step pays off part of the deficit. At zero, the drafter may prefill again.
            self._estimated_gain_s += EXPLORATION_FRACTION * plain_step_s
            if estimate.prefill_s:
                return {}, 0.0
        if num_steps:
            saved_s = plain_step_s * (1 - costs.throughput(lookup_drafts) / throughput)
            self._estimated_gain_s = min(
                self._estimated_gain_s + saved_s - estimate.prefill_s,
                MAX_SAVED_STEPS * plain_step_s,
            )
        elif self._should_explore(estimate, plain_step_s):
            num_steps = 1
        else:
            return {}, 0.0

        # Below this probability, another draft step is expected to take more time than it saves.
        tokens_forgone = estimate.draft_step_s * throughput
        break_even_prob = tokens_forgone / self._model_acceptance_rate / len(estimate.slots)
        drafts = self._run_drafter(
            drafter,
            {slot: tokens_by_slot[slot] for slot in estimate.slots},
            {slot: min(num_steps, max_tokens[slot]) for slot in estimate.slots},
            max(MIN_ACCEPT_PROB, break_even_prob),
        )
        longest = max((len(draft.tokens) for draft in drafts.values()), default=0)
        return drafts, estimate.draft_step_s * longest

    def _should_explore(self, estimate: CostEstimate, plain_step_s: float) -> bool:
        """Add this step's share to the exploration budget, and spend it if it covers a draft."""
        if self._estimated_gain_s >= 0:
            self._exploration_budget_s += EXPLORATION_FRACTION * plain_step_s
        if self._exploration_budget_s < estimate.draft_step_s + estimate.prefill_s:
            return False
        self._exploration_budget_s = 0.0
        return True

    def _best_num_draft_steps(
        self, estimate: CostEstimate, costs: CostModel, lookup_drafts: AcceptProbs
    ) -> tuple[int, float]:
        """Return the number of draft steps with the best expected throughput, and that throughput.

        The number is 0 if the lookup drafts alone are best.
        """
        best_num_steps, best_throughput = 0, costs.throughput(lookup_drafts)
        amortized_prefill_s = estimate.prefill_s / PREFILL_AMORTIZATION_STEPS
        probs: list[float] = []
        for num_steps in range(1, MAX_DRAFT_STEPS + 1):
            probs = [*probs, self._model_acceptance_rate**num_steps]
            drafts = lookup_drafts | {
                slot: max(probs, lookup_drafts.get(slot, []), key=sum) for slot in estimate.slots
            }
            num_draft_tokens = sum(map(len, drafts.values()))
            if probs[-1] < MIN_ACCEPT_PROB or num_draft_tokens > costs.max_draft_tokens:
                break
            drafting_s = num_steps * estimate.draft_step_s + amortized_prefill_s
            if (throughput := costs.throughput(drafts, drafting_s)) > best_throughput:
                best_num_steps, best_throughput = num_steps, throughput
        return best_num_steps, best_throughput

    def _run_drafter(
        self,
        drafter: Drafter,
        tokens_by_slot: TokensBySlot,
        max_tokens: dict[int, int],
        min_prob: float,
    ) -> dict[int, Draft]:
        """Return a drafter's drafts that are not empty, and keep them to be scored."""
        drafts = {
            slot: Draft(drafter.acceptance_rates(slot), max_tokens[slot], min_prob)
            for slot in tokens_by_slot
        }
        drafter.draft(tokens_by_slot, drafts)
        drafts = {slot: draft for slot, draft in drafts.items() if draft.tokens}
        from_model = drafter is self._model_drafter
        for slot, draft in drafts.items():
            self._unscored[slot].append((len(tokens_by_slot[slot]), draft, from_model))
        return drafts

    def _update_acceptance_rates(self, tokens_by_slot: TokensBySlot) -> None:
        """Score the last drafts against the generated tokens, up to each draft's first miss."""
        for slot, tokens in tokens_by_slot.items():
            for start, draft, from_model in self._unscored[slot]:
                rates = draft.acceptance_rates
                compared = zip(draft.tokens, draft.buckets, tokens[start:], strict=False)
                for drafted, bucket, generated in compared:
                    outcome = 1.0 if drafted == generated else 0.0
                    rates[bucket] += BUCKET_EMA_WEIGHT * (outcome - rates[bucket])
                    if from_model:
                        error = outcome - self._model_acceptance_rate
                        self._model_acceptance_rate += OVERALL_EMA_WEIGHT * error
                    if drafted != generated:
                        break
            self._unscored[slot].clear()


def _accept_probs(drafts: dict[int, Draft]) -> AcceptProbs:
    return {slot: draft.accept_probs for slot, draft in drafts.items()}
