"""Cached prefixes are isolated by caller, in every tier, on a fake backend."""

import random

import pytest

from fireside.runtime.engine.cache import disk
from fireside.runtime.engine.cache.disk_tier import DiskTier
from fireside.runtime.engine.cache.prefix import common_prefix_length
from fireside.runtime.engine.scheduling.step_times import StepTimes
from fireside.runtime.engine.speculation.standalone import StandaloneDraftModel
from tests.support.fake_backend import (
    CACHE_KINDS,
    VOCAB_SIZE,
    FakeBackend,
    Rig,
    flat_step_costs,
    image_chunk,
    random_tokens,
)

SECRET = random_tokens(0, 700)


@pytest.mark.parametrize("kind", CACHE_KINDS)
@pytest.mark.parametrize("tier", ["pool", "RAM", "disk"])
def test_a_prefix_is_reused_only_by_its_own_caller(home, kind, tier):
    def new_rig():
        backend = FakeBackend(num_slots=4 if tier == "pool" else 1, kind=kind)
        return Rig(backend, disk_tier=DiskTier("model", None) if tier == "disk" else None)

    rig = new_rig()
    rig.ask(SECRET, 1, caller="a")
    rig.ask(random_tokens(1, 20), 1, caller="a")
    if tier == "disk":
        rig.cache.close()
        rig = new_rig()
    assert rig.cached[rig.ask([*SECRET, 1], 1, caller="b")] == 0
    assert rig.cached[rig.ask([*SECRET, 2], 1, caller="a")] == 700
    assert rig.cached[rig.ask([*SECRET, 1, 3], 1, caller="b")] == 701


def test_an_image_is_encoded_for_each_caller():
    rig, chunk = Rig(FakeBackend()), image_chunk()
    prompt = [*[chunk.token] * chunk.num_positions, 1]
    jobs = [rig.ask(prompt, images={0: chunk}, caller=caller) for caller in "aba"]
    assert [rig.cached[job] for job in jobs] == [0, 0, chunk.num_positions]


@pytest.mark.parametrize("kind", CACHE_KINDS)
@pytest.mark.parametrize("steps_between", [0, 3, 15, 60])
def test_scheduling_does_not_reveal_whether_a_prompt_matches_another_callers(kind, steps_between):
    """Caller a's request is waiting, in prefill, decoding or finished when b's guess arrives."""

    def observe_steps(secret):
        rig = Rig(FakeBackend(max_batch_tokens=64, kind=kind), ngrams=False)
        # Checkpoints follow the line breaks, so both secrets have none.
        rig.submit([token if token != ord("\n") else 1 for token in secret], 30, caller="a")
        for _ in range(steps_between):
            rig.step()
        rig.submit([token if token != ord("\n") else 1 for token in SECRET[:600]], caller="b")
        seen = []
        while not rig.scheduler.idle:
            rig.step()
            seen.append((rig.backend.num_fed_tokens, rig.scheduler.activity(), dict(rig.cached)))
        return seen

    assert observe_steps(SECRET) == observe_steps(random_tokens(1, 700))


@pytest.mark.parametrize(("caller", "prefills_again"), [("a", False), ("b", True)])
def test_a_draft_model_reuses_a_prefix_only_for_its_own_caller(monkeypatch, caller, prefills_again):
    monkeypatch.setattr(StepTimes, "costs", flat_step_costs)
    draft_backend = FakeBackend(num_slots=1)
    rig = Rig(
        FakeBackend(num_slots=1),
        ngrams=False,
        draft_model=StandaloneDraftModel(draft_backend, VOCAB_SIZE),
    )
    rig.ask(SECRET, 200, caller="a")
    before = draft_backend.num_fed_tokens
    rig.ask(SECRET, 200, caller=caller)
    assert (draft_backend.num_fed_tokens - before > len(SECRET)) == prefills_again


@pytest.mark.parametrize("seed", range(12))
def test_the_disk_holds_only_tokens_of_cacheable_requests_that_were_not_cleared(home, seed):
    rng = random.Random(seed)
    rigs, cacheable = [], []
    for _ in range(2):
        backend = FakeBackend(rng.choice([1, 3]), num_cells=1700, kind=CACHE_KINDS[seed % 3])
        rigs.append(Rig(backend, rng.choice([0, 10**9]), DiskTier("model", None)))
    for _ in range(25):
        rig, chat = rng.choice(rigs), rng.choice(["", "x", "y"])
        prompt = random_tokens(rng.randrange(3), rng.choice([100, 600])) + random_tokens(
            rng.random(), 100
        )
        fields = {"caller": rng.choice("ab"), "disk_cache": rng.random() < 0.6}
        job = rig.submit(prompt, 2, chat_id=chat, **fields)
        if fields["disk_cache"]:
            cacheable.append(rig.sequences[job])
        for _ in range(rng.choice([0, 1, 9])):
            rig.step()
        if rng.random() < 0.2:
            cleared = rng.choice([None, ["x"], ["y"]])
            disk.clear(cleared)
            cacheable = [each for each in cacheable if cleared and each.job.chat_id not in cleared]
    for rig in rigs:
        rig.drain()
        rig.cache.close()

    for entry in DiskTier("model", None).entries:
        own = [s for s in cacheable if (s.scope, s.job.chat_id) == (entry.scope, entry.chat_id)]
        assert len(entry.tokens) in [
            common_prefix_length(entry.tokens, each.tokens) for each in own
        ]
