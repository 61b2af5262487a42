"""Drafts from counts of earlier replies: what they guess, and whose text they may draw on."""

import random
from array import array

import pytest

from fireside.runtime.core.settings import Sampling
from fireside.runtime.engine.cache.prefix import Scope
from fireside.runtime.engine.scheduling import planner
from fireside.runtime.engine.scheduling.step_times import StepTimes
from fireside.runtime.engine.speculation import ngram_counts
from fireside.runtime.engine.speculation.drafter import Draft
from fireside.runtime.engine.speculation.ngram_counts import NgramCounts
from fireside.runtime.engine.speculation.ngrams import MAX_SCOPES, NgramDrafter
from tests.support.fake_backend import FakeBackend, Rig, flat_step_costs

# The fake model's cycle is longer than this, so such a reply has next to nothing to copy.
SHORT_REPLY_TOKENS = 12


@pytest.fixture(autouse=True)
def cheap_drafts(monkeypatch):
    monkeypatch.setattr(StepTimes, "costs", flat_step_costs)
    monkeypatch.setattr(planner, "SEEDED_STEP_COSTS", flat_step_costs(None, 1, 32))


def counts_of(tokens):
    counts = NgramCounts()
    for position, token in enumerate(tokens):
        counts.add(tokens[max(0, position - 2) : position], token)
    return counts


def decode_feeds(rig, **fields):
    """Run a short reply, and return the tokens that each step after its prefill was fed."""
    rig.backend.steps.clear()
    rig.ask([5, 1], SHORT_REPLY_TOKENS, **fields)
    return [feed.tokens for [feed] in rig.backend.steps[1:]]


def rig_after_a_long_reply(**fields):
    rig = Rig(FakeBackend(num_slots=1))
    rig.ask([2], 200, **fields)
    return rig


def test_the_guess_is_the_commonest_follower_of_the_surest_context():
    counts = counts_of([1, 2, 3, 0] * 4 + [4, 2, 5, 0] * 3 + [6, 0] * 2)
    contexts = [[9, 2], [4, 2], [9, 9], []]
    assert [counts.predict(context)[1] for context in contexts] == [3, 5, 0, 0]
    assert NgramCounts().predict([1, 2]) is None


def test_counts_stay_bounded_and_keep_what_is_frequent(monkeypatch):
    monkeypatch.setattr(ngram_counts, "MAX_NGRAMS", 200)
    rng = random.Random(0)
    tokens = [token for _ in range(2000) for token in (1, 2, rng.randrange(3, 10**6))]
    counts = counts_of(tokens)
    assert len(counts._likeliest) <= len(counts._counts) <= 200
    assert counts.predict([7, 1])[1] == 2


def test_a_callers_earlier_reply_shortens_its_next():
    assert len(decode_feeds(rig_after_a_long_reply())) < len(decode_feeds(Rig(FakeBackend()))) / 2


@pytest.mark.parametrize(("period", "expected"), [(5, [0]), (20, [])])
def test_after_a_new_token_only_a_frequent_one_is_guessed(period, expected):
    drafter, tokens = NgramDrafter(), array("q", [1])
    drafter.start_sequence(0, None)
    for position in range(2, 203):
        tokens.append(position if position % period else 0)
        drafter.draft({0: tokens}, {0: (draft := Draft(drafter.acceptance_rates(0), 1, 0))})
    assert draft.tokens == expected


@pytest.mark.parametrize(
    "fields",
    [{"caller": "other"}, {"adapter": "other"}, {"sampling": Sampling(temperature=0, seed=1)}],
    ids=["another caller", "another adapter", "seeded"],
)
def test_earlier_replies_change_no_step(fields):
    expected = decode_feeds(Rig(FakeBackend(num_slots=1)), **fields)
    assert decode_feeds(rig_after_a_long_reply(), **fields) == expected


def test_clearing_the_cache_drops_the_counts():
    rig = rig_after_a_long_reply()
    rig.scheduler.forget(None)
    assert decode_feeds(rig) == decode_feeds(Rig(FakeBackend(num_slots=1)))


def test_only_the_latest_callers_counts_are_kept():
    rig = Rig(FakeBackend())
    callers = [str(number) for number in range(MAX_SCOPES + 1)]
    for caller in [*callers[:-1], callers[0], callers[-1]]:
        rig.ask([1], 2, caller=caller)
    kept = rig.scheduler._speculator._lookup_drafter._counts_by_scope
    assert set(kept) == {Scope(caller) for caller in callers if caller != callers[1]}


@pytest.mark.parametrize("kind", ["full", "recurrent"])
def test_guesses_change_no_sampled_reply(kind):
    replies, accepted = [], []
    for ngrams in (True, False):
        rig = Rig(FakeBackend(kind=kind), ngrams=ngrams)
        for seed in range(10):
            job = rig.submit([1 + seed], SHORT_REPLY_TOKENS, sampling=Sampling(1.0, top_k=8))
            # The same random numbers, without the seed that would rule earlier replies out.
            rig.sequences[job].sampler._random.seed(seed)
            rig.drain()
        replies.append(rig.text)
        accepted.append(rig.scheduler.activity().accepted)
    assert replies[0] == replies[1] and accepted[0] > 20
