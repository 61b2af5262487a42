"""On the real library, each way of reusing a prefix gives the logits of reading it afresh."""

import random

import numpy as np
import pytest

from fireside.runtime.engine.admission import CHECKPOINT_MARGIN
from fireside.runtime.engine.archive import Archive
from fireside.runtime.engine.backend import Feed
from fireside.runtime.llama.context import Context
from fireside.runtime.llama.model import Model
from fireside.runtime.llama.plan import Plan
from fireside.runtime.llama.vocabulary import Vocabulary
from fireside.runtime.settings import Sampling
from tests.runtime.engine.fake import Rig
from tests.support.random_models import random_model

# Attention sums in 16-bit floats, in an order that depends on the batch.
NOISE = 0.03


def text(seed, length):
    chance = random.Random(seed)
    return [chance.randrange(6, 262) for _ in range(length)]


def plan(slots, pool=2048):
    return Plan(ctx=pool, pool=pool, parallel=slots, threads=1, batch=128)


@pytest.fixture(scope="module", params=["llama", "gemma3", "qwen35"])
def model(request, tmp_path_factory):
    path = random_model(tmp_path_factory.mktemp("random") / "model.gguf", request.param)
    return Model(path, plan(1))


class Checked(Rig):
    """Keeps each row of logits that a token was chosen from."""

    def __init__(self, model, slots, pool=2048, **options):
        context = Context(model, plan(slots, pool))
        super().__init__(context, vocabulary=Vocabulary(model.pointer), **options)
        self.model, self.rows = model, {}

    def submit(self, *arguments, **fields):
        job = super().submit(*arguments, **fields)
        sequence, rows = self.sequences[job], self.rows.setdefault(job, [])
        advance = sequence.advance
        sequence.advance = lambda row, sampled: (rows.append(row.copy()), advance(row, sampled))
        return job

    def error(self, job, change=None):
        """The largest difference from the logits of a fresh context."""
        sequence = self.sequences[job]
        tokens = sequence.tokens[:-1].tolist()
        if change is not None:
            tokens[change] ^= 1
        cold = Context(self.model, plan(1))
        start = sequence.prompt_length - 1
        for position in range(0, start, 128):
            cold.decode([Feed(0, position, tokens[position : min(start, position + 128)], 0)])
        rows = [
            cold.decode([Feed(0, at, [tokens[at]], 1)])[0].copy()
            for at in range(start, len(tokens))
        ]
        cold.close()
        return np.abs(np.array(rows) - np.array(self.rows[job])).max()


@pytest.mark.parametrize("slots", [1, 4], ids=["from RAM", "from the pool"])
def test_a_follow_up_resumes_near_the_point_of_difference(model, slots):
    rig = Checked(model, slots)
    chat = text(0, 700)
    rig.ask(chat, 200)
    rig.ask(text(1, 30))
    job = rig.ask(chat[:-4] + text(2, 10))
    assert rig.cached[job] >= 700 - CHECKPOINT_MARGIN
    assert rig.error(job) < NOISE
    # One wrong token in the reused part would have shown.
    assert rig.error(job, change=665) > 2 * NOISE


def test_a_chat_that_is_only_extended_reuses_all_of_itself(model):
    rig = Checked(model, 2)
    first = rig.ask(text(0, 300), 50)
    job = rig.ask(text(0, 300) + rig.reply(first) + text(1, 10))
    assert rig.cached[job] == 349
    assert rig.error(job) < NOISE


def test_requests_that_arrive_together_share_a_prefix(model):
    rig = Checked(model, 4)
    jobs = [rig.submit([*text(0, 400), 10 + n, *text(n, 60)], 150) for n in range(4)]
    rig.drain()
    assert [rig.cached[job] for job in jobs] == [0, 400, 400, 400]
    assert max(map(rig.error, jobs)) < NOISE


def test_a_paused_request_goes_on_as_if_it_had_not_been(model):
    rig = Checked(model, 2, pool=512)
    jobs = [rig.submit(text(seed, 200), 150) for seed in range(2)]
    rig.drain()
    assert [len(rig.reply(job)) for job in jobs] == [150, 150]
    assert max(map(rig.error, jobs)) < NOISE


def test_a_prompt_comes_back_from_disk(model, home):
    rig = Checked(model, 2, archive=Archive("key", None))
    rig.ask(text(0, 700), 60)
    rig.cache.close()
    rig = Checked(model, 4, archive=Archive("key", None))
    job = rig.ask(text(0, 700))
    assert rig.cached[job] >= 700 - CHECKPOINT_MARGIN
    assert rig.error(job) < NOISE


class Halves:
    """Stands for an image that takes two batches."""

    length = cells = 200

    def __init__(self, context):
        self.context = context

    def decode(self, pointer, slot, position, batch):
        feeds = [Feed(slot, position + at, text(at, 100), 0) for at in (0, 100)]
        return int(any(self.context.decode([feed]) is None for feed in feeds))


def test_an_image_that_fills_the_pool_half_way_leaves_no_trace(model):
    rows = []
    for disturbed in (False, True):
        context = Context(model, plan(2, 256))
        context.decode([Feed(0, 0, text(0, 100), 0)])
        assert not (disturbed and context.decode_image(0, 100, Halves(context)))
        rows.append(context.decode([Feed(0, 100, [9], 1)]).copy())
    assert np.abs(rows[0] - rows[1]).max() < NOISE


def test_rejected_drafts_leave_no_trace(model):
    rig = Checked(model, 1)
    sampling = Sampling(temperature=1, top_k=2, seed=0)
    job = rig.ask(text(0, 5) * 20, 300, sampling=sampling, logit_bias=dict.fromkeys(text(0, 3), 9))
    activity = rig.scheduler.activity()
    assert activity.drafted == 0 if model.recurrent else 0 < activity.accepted < activity.drafted
    assert rig.error(job) < NOISE
