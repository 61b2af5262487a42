"""Which steps are judged, on a simulated clock."""

import time

import pytest

from fireside.runtime.core.settings import Sampling
from fireside.runtime.core.status import Slowdown
from fireside.runtime.engine.scheduling.slowdown import SlowdownMonitor
from fireside.runtime.engine.scheduling.step_times import StepTimes
from fireside.runtime.placement.contention import ContentionMeter
from tests.support.fake_backend import FakeBackend, Rig, flat_step_costs, random_tokens

SLOWDOWN = Slowdown("threads", "slow")


class TimedRig(Rig):
    """Steps of over 0.1 s are slow, up to 200 tokens of context. Each takes `step_s()`."""

    def __init__(self, monkeypatch):
        self.now, self.runs, self.verdict, self.contended_cpus = 1.0, [], SLOWDOWN, 0
        self.step_s = lambda: 0.2
        super().__init__(FakeBackend())
        self.scheduler._monitor = SlowdownMonitor(0.1, 200, 1, self._diagnose)
        decode = self.backend.decode

        def timed_decode(*arguments):
            self.now += self.step_s()
            return decode(*arguments)

        monkeypatch.setattr(self.backend, "decode", timed_decode)
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        monkeypatch.setattr(ContentionMeter, "contended_cpus", lambda _: self.contended_cpus)

    def _diagnose(self, run):
        self.runs.append(run)
        return self.verdict


@pytest.fixture
def rig(monkeypatch):
    return TimedRig(monkeypatch)


def test_a_slow_reply_is_diagnosed_once_and_a_quick_step_ends_the_slowdown(rig):
    rig.ask(random_tokens(0, 10), 100)
    assert [run.step_s for run in rig.runs] == [pytest.approx(0.2)]
    assert rig.scheduler.activity().slowdown == SLOWDOWN
    rig.step_s = lambda: 0.05
    rig.ask(random_tokens(1, 10), 20)
    assert rig.scheduler.activity().slowdown is None


def test_a_moment_of_slow_steps_is_not_judged(rig):
    rig.step_s = lambda: 5 if len(rig.backend.steps) % 10 < 3 else 0.05
    rig.ask(random_tokens(0, 10), 100, sampling=Sampling(temperature=2))
    assert rig.runs == []


def test_long_contexts_batches_adapters_and_short_replies_are_not_judged(rig):
    rig.ask(random_tokens(0, 300), 40)
    rig.ask(random_tokens(1, 10), 40, adapter="a")
    for seed in range(10):
        rig.ask(random_tokens(seed, 10), 4)
    rig.submit(random_tokens(2, 10), 150)
    rig.submit(random_tokens(3, 10), 150)
    for _ in range(20):
        rig.step()
    assert len(rig.scheduler.running) == 2 and rig.runs == []


def test_steps_with_drafts_are_not_judged_and_drafts_wait_during_a_run(rig, monkeypatch):
    monkeypatch.setattr(StepTimes, "costs", flat_step_costs)
    rig.scheduler._speculator.propose = lambda slots, *_: {slot: [1, 2] for slot in slots}
    rig.ask(random_tokens(0, 10), 100)
    assert rig.runs == []

    # Only the first step has no draft of its own accord.
    rig.backend.steps.clear()
    monkeypatch.setattr(
        StepTimes, "costs", lambda *args: flat_step_costs(*args) if rig.backend.steps[1:] else []
    )
    rig.ask(random_tokens(1, 10), 100)
    sizes = [len(feed.tokens) for [feed] in rig.backend.steps[1:]]
    assert len(rig.runs) == 1 and sizes[:10] == [1] * 9 + [3]


def test_runs_of_no_known_cause_grow_rare_and_contention_is_timed_across_them(rig, monkeypatch):
    monkeypatch.setattr(StepTimes, "costs", lambda *_: [])
    rig.verdict, rig.contended_cpus, rig.step_s = None, 1, lambda: 1
    rig.ask(random_tokens(0, 10), 120)
    assert [round(run.contended_s) for run in rig.runs] == [0, 9, 23, 47, 91]
