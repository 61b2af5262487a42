"""The rule that limits drafts, and the drafter that asks a small model."""

from array import array
from types import SimpleNamespace

import numpy as np
import pytest

from fireside.runtime.engine.drafters import small_model
from fireside.runtime.engine.drafters.ngrams import NgramDrafter
from fireside.runtime.engine.drafters.small_model import DraftModel
from fireside.runtime.engine.pace import Pace
from fireside.runtime.engine.prefix import common_length
from fireside.runtime.engine.speculation import Guess, Prices, Speculation
from tests.runtime.engine.fake import WIDTH, FakeBackend, Rig, cheap_drafts, logits_after

CHEAP = Prices(saving=1.0, steps=[1 + 0.1 * guesses for guesses in range(16)])


class Counting:
    """Guesses that the reply counts upwards."""

    def __init__(self, seconds):
        self.odds, self.seconds, self.asked = [0.9], seconds, 0

    def earn(self, seconds):
        pass

    def cost(self, tokens):
        return self.seconds

    def guesses(self, tokens):
        for ahead in range(1, 100):
            self.asked += 1
            yield Guess(tokens[-1] + ahead, 0)


def lengths(drafter, reply, prices=CHEAP):
    speculation = Speculation([drafter])
    ends = range(1, len(reply))
    return [len(speculation.draft(array("q", reply[:end]), prices)) for end in ends]


def test_drafts_grow_while_they_are_right_fall_to_nothing_and_come_back():
    found = lengths(Counting(0), [*range(50), *[0] * 50, *range(50)])
    assert (found[45], found[95], found[-1]) == (15, 0, 15)


def test_a_drafter_that_costs_time_is_not_even_asked_where_it_cannot_pay():
    slow, wrong = Counting(0.9), Counting(0.3)
    assert not any(lengths(slow, list(range(200))))
    lengths(wrong, [0] * 200)
    assert slow.asked == 0 < wrong.asked < 40


def test_where_a_second_token_is_dear_only_long_drafts_are_made():
    prices = Prices(saving=1.0, steps=[1, *(2.5 + 0.3 * guesses for guesses in range(1, 16))])
    assert prices.best_length([0.9, 0.8]) == 0
    assert prices.best_length([0.9] * 8 + [0.2] * 7) == 8


def test_a_copy_is_followed_past_a_change_and_past_later_look_alikes():
    original = [*range(100, 130), 1, 2, *range(130, 160), 1, 2, 3]
    drafter, tokens = NgramDrafter(), array("q", original)
    guessed = []
    for token in [*original[:25], 7, *original[26:]]:
        guessed.append(next(drafter.guesses(tokens), Guess(None, 0)).token == token)
        tokens.append(token)
    assert [index for index, right in enumerate(guessed) if not right] == [0, 1, 25, 26]


def test_a_small_model_that_agrees_saves_steps_and_changes_nothing(monkeypatch):
    small = DraftModel(FakeBackend(), WIDTH)
    small.cost = lambda slot, tokens: 0.0
    rig = Rig(FakeBackend(), drafters=lambda slot, seeded: [small.drafter(slot)])
    monkeypatch.setattr(Pace, "costs", cheap_drafts)
    expected = [1, 2, 3]
    job = rig.ask(expected, 100)
    for _ in range(100):
        expected = [*expected, int(np.argmax(logits_after(expected, "")))]
    assert rig.reply(job) == expected[3:]
    assert len(rig.backend.steps) < 30


@pytest.mark.parametrize("agrees", [True, False])
def test_over_many_short_replies_a_small_model_gains_or_loses_under_five_percent(
    monkeypatch, agrees
):
    backend = FakeBackend()
    # The small model takes a fifth of the large one's step for each token that it is fed.
    clock = SimpleNamespace(monotonic=lambda: 0.2 * backend.fed)
    monkeypatch.setattr(small_model, "time", clock)
    small, steps, replies, length = DraftModel(backend, WIDTH), 0.0, 100, 40
    for first in range(replies):
        reply = [first % WIDTH, *range(20)]
        for _ in range(length):
            likeliest = int(np.argmax(logits_after(reply, "")))
            reply.append(likeliest if agrees else (likeliest + 1) % WIDTH)
        speculation, end = Speculation([small.drafter(0)]), len(reply) - length
        while end < len(reply):
            draft = speculation.draft(array("q", reply[:end]), CHEAP)
            steps += CHEAP.steps[len(draft)]
            end += 1 + common_length(array("q", draft), array("q", reply[end:]))
    assert (steps + clock.monotonic()) / (replies * length) < (0.8 if agrees else 1.05)


def test_chunks_follow_the_measured_speed_and_shrink_beside_streams():
    slow, fast = Pace(), Pace()
    slow.record(1.0, size=300, read=300)
    fast.record(1.0, size=10_000, read=10_000)
    assert slow.chunk(streams=1) < slow.chunk(streams=0) <= 300 < fast.chunk(streams=1)


def test_chunks_grow_where_each_step_has_a_large_fixed_cost():
    def settled(fixed, each):
        pace = Pace()
        for _ in range(10):
            size = min(512, pace.chunk(streams=0))
            pace.record(fixed + each * size, size, size)
        return size

    assert (settled(fixed=2.0, each=0.001), settled(fixed=0.1, each=0.1)) == (512, 64)


def test_twins_that_do_not_fit_together_do_not_take_turns_at_reading(monkeypatch):
    monkeypatch.setattr(Pace, "costs", cheap_drafts)
    backend = FakeBackend(cells=500)
    small = DraftModel(backend, WIDTH)
    rig = Rig(FakeBackend(), drafters=lambda slot, seeded: [small.drafter(slot)])
    for first in (1, 2):
        rig.submit([first] * 300, 100)
    rig.drain()
    assert 300 < backend.fed < 1500
