"""A draft head's shortlist: which tokens it holds, and that it scores them as the whole layer."""

import random
from array import array

import gguf
import numpy as np
import pytest

from fireside.runtime.core.settings import LoadOptions, Sampling
from fireside.runtime.engine.fitting import fit
from fireside.runtime.engine.scheduling.step_times import StepTimes
from fireside.runtime.ipc.messages import Load
from fireside.runtime.ipc.plan import Plan
from fireside.runtime.llama import shortlist
from fireside.runtime.llama.backend import Feed
from fireside.runtime.llama.model import Model
from fireside.runtime.llama.shortlist import Shortlist, uses_shortlist
from fireside.runtime.store.header import read_header
from tests.support.checked import LogitCheckRig
from tests.support.fake_backend import flat_step_costs
from tests.support.heads import counting_model
from tests.support.placements import plan
from tests.support.random_models import TOKENS, WIDTH, describe, write

NUM_SHARED_ROWS, NUM_SLOT_ROWS = 40, 48


@pytest.fixture(autouse=True)
def small_shortlist(monkeypatch):
    monkeypatch.setattr(shortlist, "MIN_VOCAB_SIZE", TOKENS)
    monkeypatch.setattr(shortlist, "NUM_SHARED_ROWS", NUM_SHARED_ROWS)
    monkeypatch.setattr(shortlist, "NUM_SLOT_ROWS", NUM_SLOT_ROWS)
    monkeypatch.setattr(shortlist, "NUM_CANDIDATES", 4)
    monkeypatch.setattr(StepTimes, "costs", flat_step_costs)


@pytest.fixture
def rig(tmp_path):
    """Two slots of the counting model, whose head is always right if it scores the whole layer."""
    path, head = counting_model(tmp_path, "mtp")
    model = Model(path, plan(use_draft_head=True))
    model.place = "cpu"
    return LogitCheckRig(model, 2, head=head, max_rollback=3, ngrams=False)


def num_accepted(rig, prompt, length, **fields):
    """Run a job, check that its reply is the model's own, and count its accepted draft tokens."""
    before = rig.scheduler.activity().accepted
    job = rig.ask(prompt, length, **fields)
    assert rig.reply(job) == [*range(prompt[-1] + 1, prompt[-1] + 1 + length)]
    assert rig.error(job) < 0.02
    return rig.scheduler.activity().accepted - before


def test_each_slot_scores_the_shared_rows_and_its_own_latest_tokens(tmp_path):
    quant, rng = gguf.GGMLQuantizationType.Q8_0, random.Random(0)
    rows = gguf.quantize(np.random.default_rng(0).normal(size=(TOKENS, WIDTH)), quant)
    writer = describe(tmp_path / "tied.gguf", "qwen35")
    writer.add_tensor("token_embd.weight", rows, raw_dtype=quant)
    write(writer, {})
    weights, sequences = gguf.dequantize(rows, quant), {0: array("q"), 1: array("q")}

    with Shortlist(read_header(tmp_path / "tied.gguf"), plan(slots=2)) as scorer:
        for _ in range(200):
            slot = rng.randrange(2)
            if rng.random() < 0.05:
                del sequences[slot][:]
                scorer.truncate(slot, 0)
            # A negative token is an image's placeholder.
            sequences[slot].extend(rng.choices(range(-3, TOKENS), k=10))
            scorer.add_sequence(slot, sequences[slot])
            hiddens = {slot: weights[rng.randrange(TOKENS)] for slot in sequences}
            top = scorer.top_two(hiddens)
            for slot, sequence in sequences.items():
                latest = dict.fromkeys(t for t in reversed(sequence) if t >= NUM_SHARED_ROWS)
                listed = [*range(NUM_SHARED_ROWS), *list(latest)[:NUM_SLOT_ROWS]]
                logits = weights @ hiddens[slot]
                assert set(top.tokens[slot]) <= set(listed)
                assert top.logits[slot] == pytest.approx(logits[top.tokens[slot]], abs=0.5)
                assert top.logits[slot] == pytest.approx(np.sort(logits[listed])[:-3:-1], abs=0.5)


def test_a_head_drafts_shared_tokens_and_those_of_the_prompt(rig):
    assert num_accepted(rig, [8], 30) > 20
    assert num_accepted(rig, [*range(91, 60, -1), 60], 30) > 20


def test_a_token_that_is_not_listed_is_still_generated(rig):
    assert num_accepted(rig, [60], 30) < 10


def test_a_head_drafts_what_the_model_ranked_high_for_its_own_slot(rig):
    context, prompts = rig.backend, {0: [60], 1: [60]}
    rows = context.decode([Feed(slot, 0, prompt, 1) for slot, prompt in prompts.items()])
    rows[:] = np.linspace(0, 1, TOKENS)
    rows[1, 62] = 2
    top = context.head.predict({slot: array("q", [60, 61]) for slot in prompts})
    assert [62 in tokens for tokens in top.tokens] == [False, True]


def test_another_callers_tokens_change_no_draft(rig):
    fresh = num_accepted(rig, [60], 30, caller="first")
    # Both slots, so that the next caller must take one of them.
    for last in (8, 9):
        rig.submit([*range(61, 91), last], 10, caller="second")
    rig.drain()
    assert num_accepted(rig, [60], 30, caller="third") == fresh


def test_sampled_replies_are_the_same_with_a_shortlist(rig):
    replies = []
    for max_outputs in (rig.backend.max_outputs, 1):
        rig.backend.max_outputs = max_outputs
        job = rig.submit([*range(6, 30)], 100, sampling=Sampling(2.0, top_k=2))
        rig.sequences[job].sampler._random.seed(0)
        rig.drain()
        replies.append(rig.reply(job))
    assert replies[0] == replies[1] and rig.scheduler.activity().accepted


def test_only_an_mtp_head_on_the_cpu_with_a_large_vocabulary_has_one(tmp_path, monkeypatch):
    mtp = read_header(counting_model(tmp_path, "mtp beside")[1])
    eagle3 = read_header(counting_model(tmp_path, "eagle3")[1])
    assert uses_shortlist(mtp, plan()) and not uses_shortlist(eagle3, plan())
    assert not uses_shortlist(mtp, Plan(1, 1, 1, 1, devices=("CUDA0",)))
    monkeypatch.setattr(shortlist, "MIN_VOCAB_SIZE", TOKENS + 1)
    assert not uses_shortlist(mtp, plan())


def test_the_fit_counts_its_rows(tmp_path, monkeypatch):
    path, head = counting_model(tmp_path, "mtp")

    def planned_bytes():
        options = LoadOptions(device="cpu", ctx=512, parallel=2)
        planned, _ = fit(Load("m", str(path), options), head)
        return sum(share.memory for share in planned.shares)

    with_shortlist = planned_bytes()
    monkeypatch.setattr(shortlist, "MIN_VOCAB_SIZE", TOKENS + 1)
    assert with_shortlist - planned_bytes() == (NUM_SHARED_ROWS + 2 * NUM_SLOT_ROWS) * WIDTH * 4
