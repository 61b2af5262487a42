"""Draft by greedy decoding with a draft model, and measure how long that takes."""

import time
from bisect import bisect

from fireside.runtime.engine.sampling.sampler import top_tokens
from fireside.runtime.engine.speculation.drafter import CostEstimate, Draft
from fireside.runtime.engine.timing import StepTime, update_ema
from fireside.runtime.llama.backend import DraftModel, TokensBySlot

# The boundaries of the confidence buckets, by the gap between the top two logits.
LOGIT_MARGIN_BUCKETS = (1.0, 3.0)
PRIOR_ACCEPTANCE_RATES = (0.45, 0.75, 0.92)
# A draft model always lags a few tokens behind the target. A longer lag counts as a prefill.
MAX_DECODE_LAG_TOKENS = 8


class GreedyDrafter:
    """A `ModelDrafter`.

    Its acceptance rates are shared by all sequences. Otherwise each would spend time on finding
    out again that drafting does not help.
    """

    def __init__(self, model: DraftModel) -> None:
        self._model = model
        self._acceptance_rates = list(PRIOR_ACCEPTANCE_RATES)
        self._step_times_by_num_seqs: dict[int, StepTime] = {}
        self._prefill_token_s = 0.0

    def acceptance_rates(self, slot: int) -> list[float]:
        return self._acceptance_rates

    def clear_slot(self, slot: int) -> None:
        self._model.clear_slot(slot)

    def set_eager_prefill(self, enabled: bool) -> None:
        self._model.set_eager_prefill(enabled)

    def estimate_cost(self, tokens_by_slot: TokensBySlot) -> CostEstimate:
        lags = self._model.num_uncomputed_tokens(tokens_by_slot)
        prefill_s = self._prefill_token_s * _prefill_backlog(lags)
        return CostEstimate(list(lags), self._draft_step_s(len(lags)), prefill_s)

    def draft(self, tokens_by_slot: TokensBySlot, drafts: dict[int, Draft]) -> None:
        tokens_by_slot = {slot: tokens_by_slot[slot] for slot in drafts}
        num_prefilled = _prefill_backlog(self._model.num_uncomputed_tokens(tokens_by_slot))
        started_at = time.perf_counter()
        logits = self._model.predict(tokens_by_slot)
        while logits is not None:
            top_ids, top_logits = top_tokens(logits, 2)
            next_tokens = dict(zip(drafts, top_ids[:, 0].tolist(), strict=True))
            margins = (top_logits[:, 0] - top_logits[:, 1]).tolist()
            wants_more = [
                drafts[slot].add(token, bisect(LOGIT_MARGIN_BUCKETS, margin))
                for (slot, token), margin in zip(next_tokens.items(), margins, strict=True)
            ]
            self._record_step(time.perf_counter() - started_at, len(drafts), num_prefilled)
            started_at, num_prefilled = time.perf_counter(), 0
            # A draft step takes about as long for one sequence as for all, so all go on together.
            logits = self._model.extend(next_tokens) if any(wants_more) else None

    def _draft_step_s(self, num_seqs: int) -> float:
        """Estimate a draft step. An untimed batch size gets a lower bound, so that it is tried."""
        measured = {count: each.seconds for count, each in self._step_times_by_num_seqs.items()}
        smaller = (seconds for count, seconds in measured.items() if count < num_seqs)
        return measured.get(num_seqs) or max(smaller, default=0.0)

    def _record_step(self, elapsed_s: float, num_seqs: int, num_prefilled: int) -> None:
        if num_prefilled:
            prefill_s = max(0, elapsed_s - self._draft_step_s(num_seqs))
            self._prefill_token_s = update_ema(self._prefill_token_s, prefill_s / num_prefilled)
        else:
            self._step_times_by_num_seqs.setdefault(num_seqs, StepTime()).add(elapsed_s)


def _prefill_backlog(lags: dict[int, int]) -> int:
    """Count the tokens that the draft model must prefill before it can draft."""
    return sum(lag for lag in lags.values() if lag > MAX_DECODE_LAG_TOKENS)
