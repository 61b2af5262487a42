"""Whose a cached prefix is, in every tier, on a fake back end."""

import random

import pytest

from fireside.runtime.engine.cache import disk
from fireside.runtime.engine.cache.disk_tier import DiskTier
from fireside.runtime.engine.cache.prefix import common_length
from fireside.runtime.engine.scheduling.pace import Pace
from fireside.runtime.engine.speculation.small_model import SmallModel
from tests.support.fake_backend import KINDS, WIDTH, FakeBackend, Rig, cheap_drafts, image, text

SECRET = text(0, 700)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tier", ["pool", "RAM", "disk"])
def test_a_prefix_serves_its_own_caller_alone(home, kind, tier):
    def started():
        backend = FakeBackend(slots=4 if tier == "pool" else 1, kind=kind)
        return Rig(backend, disk_tier=DiskTier("model", None) if tier == "disk" else None)

    rig = started()
    rig.ask(SECRET, 1, caller="a")
    rig.ask(text(1, 20), 1, caller="a")
    if tier == "disk":
        rig.cache.close()
        rig = started()
    assert rig.cached[rig.ask([*SECRET, 1], 1, caller="b")] == 0
    assert rig.cached[rig.ask([*SECRET, 2], 1, caller="a")] == 700
    assert rig.cached[rig.ask([*SECRET, 1, 3], 1, caller="b")] == 701


def test_an_image_is_encoded_for_each_caller():
    rig, tile = Rig(FakeBackend()), image()
    prompt = [*[tile.token] * tile.length, 1]
    jobs = [rig.ask(prompt, tiles={0: tile}, caller=caller) for caller in "aba"]
    assert [rig.cached[job] for job in jobs] == [0, 0, tile.length]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("steps_between", [0, 3, 15, 60])
def test_a_right_guess_takes_the_same_steps_as_a_wrong_one(kind, steps_between):
    """The other's request is waiting, in prefill, decoding, or over."""

    def observed(secret):
        rig = Rig(FakeBackend(max_tokens=64, kind=kind), ngrams=False)
        # Checkpoints follow the line breaks, so both secrets have none.
        rig.submit([token if token != ord("\n") else 1 for token in secret], 30, caller="a")
        for _ in range(steps_between):
            rig.step()
        rig.submit([token if token != ord("\n") else 1 for token in SECRET[:600]], caller="b")
        seen = []
        while not rig.scheduler.idle:
            rig.step()
            seen.append((rig.backend.fed, rig.scheduler.activity(), dict(rig.cached)))
        return seen

    assert observed(SECRET) == observed(text(1, 700))


@pytest.mark.parametrize(("caller", "reads_again"), [("a", False), ("b", True)])
def test_a_draft_model_keeps_a_prefix_for_its_own_caller_alone(monkeypatch, caller, reads_again):
    monkeypatch.setattr(Pace, "costs", cheap_drafts)
    small = FakeBackend(slots=1)
    rig = Rig(FakeBackend(slots=1), ngrams=False, predictor=SmallModel(small, WIDTH))
    rig.ask(SECRET, 200, caller="a")
    before = small.fed
    rig.ask(SECRET, 200, caller=caller)
    assert (small.fed - before > len(SECRET)) == reads_again


@pytest.mark.parametrize("seed", range(12))
def test_the_disk_holds_only_what_a_request_that_may_be_kept_has_sent(home, seed):
    chance = random.Random(seed)
    rigs, kept = [], []
    for _ in range(2):
        backend = FakeBackend(chance.choice([1, 3]), cells=1700, kind=KINDS[seed % 3])
        rigs.append(Rig(backend, chance.choice([0, 10**9]), DiskTier("model", None)))
    for _ in range(25):
        rig, chat = chance.choice(rigs), chance.choice(["", "x", "y"])
        prompt = text(chance.randrange(3), chance.choice([100, 600])) + text(chance.random(), 100)
        fields = {"caller": chance.choice("ab"), "disk_cache": chance.random() < 0.6}
        job = rig.submit(prompt, 2, chat_id=chat, **fields)
        if fields["disk_cache"]:
            kept.append(rig.sequences[job])
        for _ in range(chance.choice([0, 1, 9])):
            rig.step()
        if chance.random() < 0.2:
            cleared = chance.choice([None, ["x"], ["y"]])
            disk.clear(cleared)
            kept = [each for each in kept if cleared and each.job.chat_id not in cleared]
    for rig in rigs:
        rig.drain()
        rig.cache.close()

    for entry in DiskTier("model", None).entries:
        own = [s for s in kept if (s.scope, s.job.chat_id) == (entry.scope, entry.chat_id)]
        assert len(entry.tokens) in [common_length(entry.tokens, each.tokens) for each in own]
