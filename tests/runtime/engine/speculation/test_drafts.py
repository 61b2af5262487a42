"""The rule that decides what to draft, and the drafters that need no native library."""

import random
from array import array

import numpy as np
import pytest

from fireside.runtime.engine.cache.prefix import Scope, common_length
from fireside.runtime.engine.scheduling.pace import Pace
from fireside.runtime.engine.speculation.drafter import Draft, Quote
from fireside.runtime.engine.speculation.ngrams import NgramDrafter
from fireside.runtime.engine.speculation.prices import Prices, Recurrence
from fireside.runtime.engine.speculation.rule import Speculation
from fireside.runtime.engine.speculation.small_model import SmallModel
from tests.support.fake_backend import (
    WIDTH,
    FakeBackend,
    NoDrafts,
    Rig,
    cheap_drafts,
    logits_after,
)

CHEAP = [0.9 + 0.1 * size for size in range(17)]
# As on Apple's GPUs, where checking a token costs nearly as much as making it.
DEAR = [0.1 + 0.9 * size for size in range(17)]


class Counting:
    """Drafts a count upwards. Each round takes `seconds`, and each new reply `catch_up`."""

    def __init__(self, seconds=0.0, catch_up=0.0):
        self.rates, self.seconds, self.catch_up = [0.9], seconds, catch_up
        self.spent, self.behind, self.keeps_up = 0.0, True, True

    def begin(self, slot):
        self.behind = True

    def acceptance(self, slot):
        return self.rates

    def keep_up(self, wanted):
        self.keeps_up = wanted

    def quote(self, streams):
        return Quote(list(streams), self.seconds, self.catch_up * self.behind)

    def draft(self, streams, drafts):
        for slot, draft in drafts.items():
            while draft.add(streams[slot][-1] + 1 + len(draft.tokens), 0):
                pass
        rounds = max((len(draft.tokens) for draft in drafts.values()), default=0)
        self.spent += self.seconds * rounds + self.catch_up * self.behind
        self.behind = False


def counted(length, right, seed=0):
    """A reply that counts upwards with this chance at each token."""
    chance, reply = random.Random(seed), [0]
    for _ in range(length):
        reply.append(reply[-1] + (1 if chance.random() < right else 100))
    return array("q", reply)


def run(speculation, reply, steps, seeded=False):
    """The length of each step's draft."""
    speculation.begin(0, Scope(), seeded)
    end, lengths = 1, []
    while end < len(reply):
        drafts = speculation.drafts({0: reply[:end]}, {0: 99}, Prices(steps, {0: 1}))
        lengths.append(len(draft := drafts.get(0, [])))
        end += 1 + common_length(array("q", draft), reply[end:])
    return lengths


def time_taken(drafter, replies, steps):
    """As a share of the time without drafts."""
    speculation, seconds = Speculation(NoDrafts(), drafter), 0.0
    for reply in replies:
        drafter.begin(0)
        seconds += sum(steps[1 + length] for length in run(speculation, reply, steps))
    return (seconds + drafter.spent) / sum(len(reply) - 1 for reply in replies) / steps[1]


def test_drafts_grow_while_they_are_right_fall_to_nothing_and_come_back():
    speculation = Speculation(Counting())
    lengths = [run(speculation, counted(200, right), CHEAP)[-2] for right in (1, 0, 1)]
    assert lengths == [15, 0, 15]


@pytest.mark.parametrize(
    ("right", "seconds", "steps", "most"),
    [
        (0.75, 0.1, CHEAP, 0.62),
        (0.75, 0.3, DEAR, 1.03),
        (0, 0.1, CHEAP, 1.03),
        (0.3, 0.4, CHEAP, 1.03),
    ],
)
def test_a_head_gains_or_loses_under_three_percent(right, seconds, steps, most):
    drafter = Counting(seconds)
    assert time_taken(drafter, [counted(100, right, seed) for seed in range(30)], steps) < most
    assert drafter.keeps_up == (most < 1)


def test_a_drafter_that_was_given_up_is_taken_up_again_when_it_would_pay():
    replies = [counted(300, 0), *(counted(100, 0.9, seed) for seed in range(20))]
    assert time_taken(Counting(0.1), replies, CHEAP) < 0.65


def test_catch_ups_that_short_replies_never_repay_are_soon_given_up():
    replies = [counted(10, 0.9, seed) for seed in range(300)]
    assert time_taken(Counting(0.1, catch_up=15), replies, CHEAP) < 1.03


def test_a_seeded_reply_uses_no_drafter_whose_use_follows_the_clock():
    drafter = Counting(0.1)
    assert not any(run(Speculation(NoDrafts(), drafter), counted(50, 1), CHEAP, seeded=True))


def test_where_a_second_token_is_dear_only_long_drafts_are_made():
    prices = Prices([0, 1, *(2.5 + 0.3 * drafted for drafted in range(1, 16))], {0: 1})
    assert prices.best({0: [0.9, 0.8]}) == {}
    assert prices.best({0: [0.9] * 8 + [0.2] * 7}) == {0: [0.9] * 8}


def test_a_recurrent_model_gets_feeds_of_one_length_and_long_ones_only_if_they_are_sure():
    chances = {0: [0.9, 0.8, 0.7], 1: [0.7, 0.1, 0.05]}
    plain = Prices(CHEAP, {0: 1, 1: 1})
    assert [len(draft) for draft in plain.best(chances).values()] == [3, 1]
    even = plain._replace(recurrence=Recurrence(undo=3, replay=0.1, extra_pass=0.9))
    assert [len(draft) for draft in even.best(chances).values()] == [3, 3]

    lone = Prices(CHEAP, {0: 1}, Recurrence(undo=2, replay=0.3, extra_pass=0.9))
    lengths = [len(lone.best({0: [rate**n for n in range(1, 16)]})[0]) for rate in (0.75, 0.99)]
    assert lengths == [2, 15]


def test_a_copy_is_followed_past_a_change_and_past_later_look_alikes():
    original = [*range(100, 130), 1, 2, *range(130, 160), 1, 2, 3]
    drafter, tokens = NgramDrafter(), array("q", original)
    drafter.begin(0)
    right = []
    for token in [*original[:25], 7, *original[26:]]:
        drafter.draft({0: tokens}, {0: (draft := Draft(drafter.acceptance(0), 1, 0))})
        right.append(draft.tokens == [token])
        tokens.append(token)
    assert [index for index, each in enumerate(right) if not each] == [0, 1, 25, 26]


@pytest.mark.parametrize("kind", ["full", "recurrent"])
def test_a_small_model_drafts_for_all_streams_at_once_and_changes_nothing(monkeypatch, kind):
    monkeypatch.setattr(Pace, "costs", cheap_drafts)
    small = FakeBackend()
    rig = Rig(FakeBackend(kind=kind), ngrams=False, predictor=SmallModel(small, WIDTH))
    jobs = [rig.submit([first, 2, 3], 60) for first in (1, 2)]
    rig.drain()
    for job, first in zip(jobs, (1, 2), strict=True):
        expected = [first, 2, 3]
        for _ in range(60):
            expected.append(int(np.argmax(logits_after(expected, ""))))
        assert rig.reply(job) == expected[3:]
    assert len(rig.backend.steps) < 20
    assert len(small.steps) < 70


def test_streams_that_do_not_fit_in_a_small_model_together_do_not_evict_each_other(monkeypatch):
    monkeypatch.setattr(Pace, "costs", cheap_drafts)
    small = FakeBackend(cells=500)
    rig = Rig(FakeBackend(), ngrams=False, predictor=SmallModel(small, WIDTH))
    for first in (1, 2):
        rig.submit([first] * 300, 100)
    rig.drain()
    assert 300 < small.fed < 1500
