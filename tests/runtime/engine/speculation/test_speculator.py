"""The speculator's policy, its cost model, and the drafters that need no native library."""

import random
from array import array

import numpy as np
import pytest

from fireside.runtime.engine.cache.prefix import Scope, common_prefix_length
from fireside.runtime.engine.scheduling.step_times import StepTimes
from fireside.runtime.engine.speculation.cost_model import CostModel, RecurrentCosts
from fireside.runtime.engine.speculation.drafter import CostEstimate, Draft
from fireside.runtime.engine.speculation.ngrams import NgramDrafter
from fireside.runtime.engine.speculation.speculator import Speculator
from fireside.runtime.engine.speculation.standalone import StandaloneDraftModel
from tests.support.fake_backend import (
    VOCAB_SIZE,
    FakeBackend,
    NullDrafter,
    Rig,
    flat_step_costs,
    logits_after,
)

FLAT_COSTS = [0.9 + 0.1 * size for size in range(17)]
# As on Apple's GPUs, where verifying a token costs nearly as much as generating it.
LINEAR_COSTS = [0.1 + 0.9 * size for size in range(17)]


class CountingDrafter:
    """Drafts a count upwards. It takes `step_s` a token, and `prefill_s` for each new sequence."""

    def __init__(self, step_s=0.0, prefill_s=0.0):
        self.rates, self.step_s, self.prefill_s = [0.9], step_s, prefill_s
        self.spent_s, self.pending_prefill_s, self.eager_prefill = 0.0, prefill_s, True

    def start_sequence(self, slot, scope=None):
        self.pending_prefill_s = self.prefill_s

    def acceptance_rates(self, slot):
        return self.rates

    def set_eager_prefill(self, enabled):
        self.eager_prefill = enabled

    def estimate_cost(self, tokens_by_slot):
        return CostEstimate(list(tokens_by_slot), self.step_s, self.pending_prefill_s)

    def draft(self, tokens_by_slot, drafts):
        for slot, draft in drafts.items():
            while draft.add(tokens_by_slot[slot][-1] + 1 + len(draft.tokens), 0):
                pass
        num_steps = max((len(draft.tokens) for draft in drafts.values()), default=0)
        self.spent_s += self.step_s * num_steps + self.pending_prefill_s
        self.pending_prefill_s = 0.0


def counting_reply(length, acceptance, seed=0):
    """Make a reply that counts upwards at each token with probability `acceptance`."""
    rng, reply = random.Random(seed), [0]
    for _ in range(length):
        reply.append(reply[-1] + (1 if rng.random() < acceptance else 100))
    return array("q", reply)


def draft_lengths(speculator, reply, step_costs, seeded=False):
    """Decode a reply, and return the length of each step's draft."""
    speculator.start_sequence(0, Scope(), seeded)
    end, lengths = 1, []
    while end < len(reply):
        drafts = speculator.propose({0: reply[:end]}, {0: 99}, CostModel(step_costs, {0: 1}))
        lengths.append(len(draft := drafts.get(0, [])))
        end += 1 + common_prefix_length(array("q", draft), reply[end:])
    return lengths


def relative_time(drafter, replies, step_costs):
    """Return the time to decode these replies, as a fraction of that without drafts."""
    speculator, verify_s = Speculator(NullDrafter(), drafter), 0.0
    for reply in replies:
        drafter.start_sequence(0)
        verify_s += sum(
            step_costs[1 + length] for length in draft_lengths(speculator, reply, step_costs)
        )
    return (verify_s + drafter.spent_s) / sum(len(reply) - 1 for reply in replies) / step_costs[1]


def test_draft_length_follows_the_acceptance_rate_down_and_up():
    speculator = Speculator(CountingDrafter())
    lengths = [
        draft_lengths(speculator, counting_reply(200, acceptance), FLAT_COSTS)[-2]
        for acceptance in (1, 0, 1)
    ]
    assert lengths == [15, 0, 15]


@pytest.mark.parametrize(
    ("acceptance", "step_s", "step_costs", "max_relative_time"),
    [
        (0.75, 0.1, FLAT_COSTS, 0.62),
        (0.75, 0.3, LINEAR_COSTS, 1.03),
        (0, 0.1, FLAT_COSTS, 1.03),
        (0.3, 0.4, FLAT_COSTS, 1.03),
    ],
)
def test_a_model_drafter_either_speeds_up_or_costs_under_three_percent(
    acceptance, step_s, step_costs, max_relative_time
):
    drafter = CountingDrafter(step_s)
    assert (
        relative_time(
            drafter, [counting_reply(100, acceptance, seed) for seed in range(30)], step_costs
        )
        < max_relative_time
    )
    assert drafter.eager_prefill == (max_relative_time < 1)


def test_exploration_resumes_a_model_drafter_when_acceptance_rises():
    replies = [counting_reply(300, 0), *(counting_reply(100, 0.9, seed) for seed in range(20))]
    assert relative_time(CountingDrafter(0.1), replies, FLAT_COSTS) < 0.65


def test_draft_prefills_stop_when_replies_are_too_short_to_amortize_them():
    replies = [counting_reply(10, 0.9, seed) for seed in range(300)]
    assert relative_time(CountingDrafter(0.1, prefill_s=15), replies, FLAT_COSTS) < 1.03


def test_a_seeded_sequence_does_not_use_the_model_drafter():
    drafter = CountingDrafter(0.1)
    assert not any(
        draft_lengths(
            Speculator(NullDrafter(), drafter), counting_reply(50, 1), FLAT_COSTS, seeded=True
        )
    )


def test_only_long_drafts_are_kept_when_the_first_draft_token_is_expensive():
    costs = CostModel([0, 1, *(2.5 + 0.3 * drafted for drafted in range(1, 16))], {0: 1})
    assert costs.trim_drafts({0: [0.9, 0.8]}) == {}
    assert costs.trim_drafts({0: [0.9] * 8 + [0.2] * 7}) == {0: [0.9] * 8}


def test_recurrent_drafts_have_equal_lengths_and_exceed_the_rollback_only_if_likely():
    accept_probs = {0: [0.9, 0.8, 0.7], 1: [0.7, 0.1, 0.05]}
    attention = CostModel(FLAT_COSTS, {0: 1, 1: 1})
    assert [len(draft) for draft in attention.trim_drafts(accept_probs).values()] == [3, 1]
    recurrent = attention._replace(
        recurrent=RecurrentCosts(max_rollback=3, replay_token_s=0.1, extra_pass_s=0.9)
    )
    assert [len(draft) for draft in recurrent.trim_drafts(accept_probs).values()] == [3, 3]

    single = CostModel(
        FLAT_COSTS, {0: 1}, RecurrentCosts(max_rollback=2, replay_token_s=0.3, extra_pass_s=0.9)
    )
    lengths = [
        len(single.trim_drafts({0: [rate**n for n in range(1, 16)]})[0]) for rate in (0.75, 0.99)
    ]
    assert lengths == [2, 15]


def test_ngram_drafts_follow_a_copy_past_an_edit_and_ignore_shorter_matches():
    original = [*range(100, 130), 1, 2, *range(130, 160), 1, 2, 3]
    drafter, tokens = NgramDrafter(), array("q", original)
    drafter.start_sequence(0, None)
    hits = []
    for token in [*original[:25], 7, *original[26:]]:
        drafter.draft({0: tokens}, {0: (draft := Draft(drafter.acceptance_rates(0), 1, 0))})
        hits.append(draft.tokens == [token])
        tokens.append(token)
    assert [index for index, hit in enumerate(hits) if not hit] == [0, 1, 25, 26]


@pytest.mark.parametrize("kind", ["full", "recurrent"])
def test_a_standalone_model_drafts_in_batches_and_changes_no_reply(monkeypatch, kind):
    monkeypatch.setattr(StepTimes, "costs", flat_step_costs)
    draft_backend = FakeBackend()
    rig = Rig(
        FakeBackend(kind=kind),
        ngrams=False,
        draft_model=StandaloneDraftModel(draft_backend, VOCAB_SIZE),
    )
    jobs = [rig.submit([first, 2, 3], 60) for first in (1, 2)]
    rig.drain()
    for job, first in zip(jobs, (1, 2), strict=True):
        expected = [first, 2, 3]
        for _ in range(60):
            expected.append(int(np.argmax(logits_after(expected, ""))))
        assert rig.reply(job) == expected[3:]
    assert len(rig.backend.steps) < 20
    assert len(draft_backend.steps) < 70


def test_sequences_that_overflow_a_draft_models_cache_do_not_evict_each_other(monkeypatch):
    monkeypatch.setattr(StepTimes, "costs", flat_step_costs)
    draft_backend = FakeBackend(num_cells=500)
    rig = Rig(
        FakeBackend(), ngrams=False, draft_model=StandaloneDraftModel(draft_backend, VOCAB_SIZE)
    )
    for first in (1, 2):
        rig.submit([first] * 300, 100)
    rig.drain()
    assert 300 < draft_backend.num_fed_tokens < 1500
