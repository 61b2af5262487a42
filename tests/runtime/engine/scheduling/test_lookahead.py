"""Tokens that a sequence only tries leave no trace, on any kind of cache."""

import json
import math
import random

import pytest

from fireside.runtime.core.settings import Sampling
from fireside.runtime.engine.sampling import thought_limits
from fireside.runtime.engine.sampling.thought_limits import EFFORT_LIMITS, EffortLimits
from fireside.runtime.engine.scheduling.pace import Pace
from fireside.runtime.engine.speculation.small_model import SmallModel
from fireside.templates.dialects import ThoughtStyle
from fireside.templates.prompt import Grammar, Thought
from tests.support import fake_backend as fake
from tests.support.fake_backend import KINDS, WIDTH, FakeBackend, Rig, text

STYLE = ThoughtStyle("", "{{", "}}")


@pytest.fixture(autouse=True)
def frequent_trials(monkeypatch):
    """The fake model never closes a box, so it is never sure, though trials go some way."""
    monkeypatch.setattr(thought_limits, "is_pause", lambda said, since_trial: since_trial >= 7)
    monkeypatch.setitem(EFFORT_LIMITS, "low", EffortLimits(math.inf, 0.2))


@pytest.mark.parametrize("seed", range(18))
def test_trials_and_choices_give_what_they_would_alone(seed, monkeypatch):
    monkeypatch.setattr(Pace, "costs", fake.cheap_drafts)
    chance = random.Random(seed)
    backend = FakeBackend(
        slots=chance.choice([1, 3]),
        cells=chance.choice([400, 2000]),
        kind=KINDS[seed % 3],
        undo=chance.choice([0, 2]),
    )
    small = SmallModel(FakeBackend(backend.slots, cells=600), WIDTH) if seed % 2 else None
    rig = Rig(backend, ram=chance.choice([0, 10**9]), predictor=small)
    expected = []
    for number in range(6):
        prompt = text(chance.randrange(2), 60) + text(chance.random(), 5)
        sampling = chance.choice([Sampling(temperature=0), Sampling(1.0, seed=number)])
        choices = [bytes(text(chance.random(), 3)).decode() for _ in range(9)]
        grammar = chance.choice([None, Grammar("choices", json.dumps(choices))])
        fields = {"sampling": sampling, "grammar": grammar, "think_budget": 40}
        rig.submit(prompt, 220, thought=Thought(STYLE, open=True, effort="low"), **fields)
        alone = Rig(FakeBackend(), ngrams=False)
        expected.append(
            alone.text[alone.ask(prompt, 220, thought=Thought(STYLE, open=True), **fields)]
        )
        for _ in range(chance.randrange(30)):
            rig.step()
            assert rig.cache.cells() == len(backend.positions)
    rig.drain()
    assert list(rig.text.values()) == expected
    assert any(ord("\\") in feed.tokens for feeds in backend.steps for feed in feeds)


@pytest.mark.parametrize("kind", KINDS)
def test_a_trial_reads_no_prompt_again_and_keeps_its_checkpoints(kind):
    fed, checkpoints = [], []
    for effort in [None, "low"]:
        rig = Rig(FakeBackend(kind=kind), ngrams=False)
        rig.ask(text(0, 2500), 400, thought=Thought(STYLE, open=True, effort=effort))
        fed.append(rig.backend.fed)
        checkpoints.append({at for at in rig.sequences[0].slot.checkpoints if at < 2500})
    assert fed[0] < fed[1] < fed[0] + 1000
    assert checkpoints[0] == checkpoints[1]


def test_choices_that_cannot_be_scored_fail_their_request_alone(monkeypatch):
    rig = Rig(FakeBackend())
    unspellable = rig.submit(text(0, 9), grammar=Grammar("choices", '["yes", "no"]'))
    other = rig.ask(text(1, 9))
    assert rig.finished == [other] and not rig.text[unspellable]
    monkeypatch.setattr(fake, "logits_after", lambda *_: [math.nan] * WIDTH)
    rig.ask(text(2, 9), grammar=Grammar("choices", json.dumps(["\1\2", "\2\1"])))
    assert rig.finished == [other]


@pytest.mark.parametrize(("begun", "said"), [("\1", b"\2\3"), ("So: ", b"\1\2\3")])
def test_a_choice_goes_on_from_what_the_client_has_begun(begun, said):
    rig = Rig(FakeBackend())
    grammar = Grammar("choices", json.dumps(["\1\2\3", "no"]), begun=begun)
    assert rig.text[rig.ask(text(0, 9), grammar=grammar)] == said
