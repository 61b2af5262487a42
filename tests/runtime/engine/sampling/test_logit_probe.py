"""A logit probe's tokens do not affect the reply or the cache, for any kind of cache."""

import json
import math
import random

import pytest

from fireside.runtime.core.settings import Sampling
from fireside.runtime.engine.sampling import thought_limits
from fireside.runtime.engine.sampling.thought_limits import EFFORT_LIMITS, EffortLimits
from fireside.runtime.engine.scheduling.step_times import StepTimes
from fireside.runtime.engine.speculation.standalone import StandaloneDraftModel
from fireside.templates.dialects import ThinkingStyle
from fireside.templates.prompt import Grammar, ThinkingConfig
from tests.support import fake_backend as fake
from tests.support.fake_backend import CACHE_KINDS, VOCAB_SIZE, FakeBackend, Rig, random_tokens

STYLE = ThinkingStyle("", "{{", "}}")


@pytest.fixture(autouse=True)
def frequent_trials(monkeypatch):
    """The fake model never closes its box, so trial answers run a few tokens and then fail."""
    monkeypatch.setattr(thought_limits, "is_pause", lambda text, since_trial: since_trial >= 7)
    monkeypatch.setitem(EFFORT_LIMITS, "low", EffortLimits(math.inf, 0.2))


@pytest.mark.parametrize("seed", range(18))
def test_replies_with_trial_answers_and_choices_match_unbatched_ones(seed, monkeypatch):
    monkeypatch.setattr(StepTimes, "costs", fake.flat_step_costs)
    rng = random.Random(seed)
    backend = FakeBackend(
        num_slots=rng.choice([1, 3]),
        num_cells=rng.choice([400, 2000]),
        kind=CACHE_KINDS[seed % 3],
        max_rollback=rng.choice([0, 2]),
    )
    draft_model = (
        StandaloneDraftModel(FakeBackend(backend.num_slots, num_cells=600), VOCAB_SIZE)
        if seed % 2
        else None
    )
    rig = Rig(backend, max_ram_bytes=rng.choice([0, 10**9]), draft_model=draft_model)
    expected = []
    for number in range(6):
        prompt = random_tokens(rng.randrange(2), 60) + random_tokens(rng.random(), 5)
        sampling = rng.choice([Sampling(temperature=0), Sampling(1.0, seed=number)])
        choices = [bytes(random_tokens(rng.random(), 3)).decode() for _ in range(9)]
        grammar = rng.choice([None, Grammar("choices", json.dumps(choices))])
        fields = {"sampling": sampling, "grammar": grammar, "think_budget": 40}
        rig.submit(prompt, 220, thought=ThinkingConfig(STYLE, open=True, effort="low"), **fields)
        alone = Rig(FakeBackend(), ngrams=False)
        expected.append(
            alone.text[alone.ask(prompt, 220, thought=ThinkingConfig(STYLE, open=True), **fields)]
        )
        for _ in range(rng.randrange(30)):
            rig.step()
            assert rig.cache.num_used_cells() == len(backend.positions)
    rig.drain()
    assert list(rig.text.values()) == expected
    assert any(ord("\\") in feed.tokens for feeds in backend.steps for feed in feeds)


@pytest.mark.parametrize("kind", CACHE_KINDS)
def test_a_trial_answer_does_not_prefill_again_or_evict_prompt_checkpoints(kind):
    num_fed_tokens, checkpoints = [], []
    for effort in [None, "low"]:
        rig = Rig(FakeBackend(kind=kind), ngrams=False)
        rig.ask(
            random_tokens(0, 2500), 400, thought=ThinkingConfig(STYLE, open=True, effort=effort)
        )
        num_fed_tokens.append(rig.backend.num_fed_tokens)
        checkpoints.append({at for at in rig.sequences[0].slot.checkpoints if at < 2500})
    assert num_fed_tokens[0] < num_fed_tokens[1] < num_fed_tokens[0] + 1000
    assert checkpoints[0] == checkpoints[1]


def test_choices_that_cannot_be_scored_fail_only_their_own_request(monkeypatch):
    rig = Rig(FakeBackend())
    unspellable = rig.submit(random_tokens(0, 9), grammar=Grammar("choices", '["yes", "no"]'))
    other = rig.ask(random_tokens(1, 9))
    assert rig.finished == [other] and not rig.text[unspellable]
    monkeypatch.setattr(fake, "logits_after", lambda *_: [math.nan] * VOCAB_SIZE)
    rig.ask(random_tokens(2, 9), grammar=Grammar("choices", json.dumps(["\1\2", "\2\1"])))
    assert rig.finished == [other]


@pytest.mark.parametrize(("begun", "expected"), [("\1", b"\2\3"), ("So: ", b"\1\2\3")])
def test_a_choice_continues_the_clients_prefilled_text(begun, expected):
    rig = Rig(FakeBackend())
    grammar = Grammar("choices", json.dumps(["\1\2\3", "no"]), prefill=begun)
    assert rig.text[rig.ask(random_tokens(0, 9), grammar=grammar)] == expected
