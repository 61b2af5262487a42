"""On llama.cpp, each way of reusing a prefix gives the logits of a fresh prefill."""

import random

import numpy as np
import pytest

from fireside.runtime.core.settings import Sampling
from fireside.runtime.engine.cache.disk_tier import DiskTier
from fireside.runtime.engine.scheduling.admission import MIN_SHARED_TOKENS
from fireside.runtime.engine.scheduling.checkpoints import END_MARGIN_TOKENS
from fireside.runtime.engine.scheduling.step_times import StepTimes
from fireside.runtime.llama.backend import Feed
from fireside.runtime.llama.context import Context
from fireside.runtime.llama.model import Model
from tests.support.checked import LogitCheckRig
from tests.support.fake_backend import flat_step_costs
from tests.support.placements import plan, with_placements
from tests.support.random_models import random_model

# Attention sums in 16-bit floats, in an order that depends on the batch.
TOLERANCE = 0.03


def random_tokens(seed, length):
    rng = random.Random(seed)
    return [rng.randrange(6, 262) for _ in range(length)]


@pytest.fixture(scope="module", params=with_placements(["llama", "gemma3", "qwen35"]))
def model(request, tmp_path_factory):
    architecture, place = request.param
    path = random_model(tmp_path_factory.mktemp("random") / "model.gguf", architecture)
    model = Model(path, plan(place))
    model.place = place
    return model


def long_reply_tokens(model):
    """Long enough that a sliding window's old cells are recycled. Other caches recycle none."""
    return 200 if model.window else 10


@pytest.mark.parametrize("slots", [1, 4], ids=["from RAM", "from the pool"])
def test_a_follow_up_resumes_near_the_point_of_difference(model, slots):
    rig = LogitCheckRig(model, slots)
    chat = random_tokens(0, 700)
    rig.ask(chat, long_reply_tokens(model))
    rig.ask(random_tokens(1, 30))
    job = rig.ask(chat[:-4] + random_tokens(2, 10))
    assert rig.cached[job] >= 700 - END_MARGIN_TOKENS
    assert rig.error(job) < TOLERANCE
    # One wrong token in the reused part would have shown.
    assert rig.error(job, change=665) > 2 * TOLERANCE


def test_a_chat_that_is_only_extended_reuses_all_of_itself(model):
    rig = LogitCheckRig(model, 2)
    first = rig.ask(random_tokens(0, 300), 50)
    job = rig.ask(random_tokens(0, 300) + rig.reply(first) + random_tokens(1, 10))
    assert rig.cached[job] == 349
    assert rig.error(job) < TOLERANCE


def test_requests_that_arrive_together_share_a_prefix(model):
    rig = LogitCheckRig(model, 4)
    jobs = [
        rig.submit(
            [*random_tokens(0, 400), 10 + n, *random_tokens(n, 60)], long_reply_tokens(model)
        )
        for n in range(4)
    ]
    rig.drain()
    assert [rig.cached[job] > 400 - MIN_SHARED_TOKENS for job in jobs] == [False, True, True, True]
    assert max(map(rig.error, jobs)) < TOLERANCE


def test_preemption_does_not_change_the_logits(model):
    rig = LogitCheckRig(model, 2, kv_cells=512)
    jobs = [rig.submit(random_tokens(seed, 235), 40) for seed in range(2)]
    rig.drain()
    assert [len(rig.reply(job)) for job in jobs] == [40, 40]
    assert max(map(rig.error, jobs)) < TOLERANCE


def test_a_prompt_is_restored_from_disk(model, home):
    rig = LogitCheckRig(model, 2, disk_tier=DiskTier("key", None))
    rig.ask(random_tokens(0, 700), 40)
    rig.cache.close()
    rig = LogitCheckRig(model, 4, disk_tier=DiskTier("key", None))
    job = rig.ask(random_tokens(0, 700))
    assert rig.cached[job] >= 700 - END_MARGIN_TOKENS
    assert rig.error(job) < TOLERANCE


class TwoBatchImage:
    """A fake image chunk that takes two batches to decode."""

    num_positions = num_cells = 200

    def __init__(self, context):
        self.context = context

    def decode(self, pointer, slot, position, batch):
        feeds = [Feed(slot, position + at, random_tokens(at, 100), 0) for at in (0, 100)]
        return int(any(self.context.decode([feed]) is None for feed in feeds))


def test_an_image_that_runs_out_of_cells_half_way_is_rolled_back(model):
    rows = []
    for with_image in (False, True):
        context = Context(model, plan(model.place, 2, 256))
        context.decode([Feed(0, 0, random_tokens(0, 100), 0)])
        assert not (with_image and context.decode_image(0, 100, TwoBatchImage(context)))
        rows.append(context.decode([Feed(0, 100, [9], 1)]).copy())
    assert np.abs(rows[0] - rows[1]).max() < TOLERANCE


@pytest.mark.parametrize("max_rollback", [0, 2])
def test_rejected_drafts_do_not_change_the_logits(model, max_rollback, monkeypatch):
    monkeypatch.setattr(StepTimes, "costs", flat_step_costs)
    rig = LogitCheckRig(model, 1, max_rollback=max_rollback)
    sampling = Sampling(temperature=1, top_k=2)
    job = rig.submit(
        random_tokens(0, 5) * 20,
        60,
        sampling=sampling,
        logit_bias=dict.fromkeys(random_tokens(0, 3), 9),
    )
    # Fixed random numbers, without the seed that would make the planner ignore `flat_step_costs`.
    rig.sequences[job].sampler._random.seed(0)
    rig.drain()
    activity = rig.scheduler.activity()
    assert 0 < activity.accepted < activity.drafted
    assert rig.error(job) < TOLERANCE
