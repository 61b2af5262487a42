"""Draft heads on the real library: the reply is the model's own, however often a head is right."""

import functools
import random
from array import array

import numpy as np
import pytest

from fireside.runtime.core.errors import EngineError, InvalidRequest
from fireside.runtime.core.settings import Sampling
from fireside.runtime.engine.cache.disk_tier import DiskTier
from fireside.runtime.engine.scheduling.step_times import StepTimes
from fireside.runtime.llama.backend import Feed, TopKLogits
from fireside.runtime.llama.model import Model
from fireside.templates.prompt import Grammar
from tests.support.checked import LogitCheckRig
from tests.support.fake_backend import flat_step_costs
from tests.support.heads import FIRST_BYTE, TARGETS, counting_model
from tests.support.placements import plan, with_placements
from tests.support.random_models import WIDTH

NOISE = 0.02
every_head = pytest.mark.parametrize("accuracy", ["always", "sometimes", "never"])


def text(seed, length):
    rng = random.Random(seed)
    return [FIRST_BYTE + rng.randrange(WIDTH) for _ in range(length)]


def count_from(prompt, length):
    return [FIRST_BYTE + (prompt[-1] - FIRST_BYTE + 1 + n) % WIDTH for n in range(length)]


@pytest.fixture(scope="module", params=with_placements(TARGETS, on_gpu=[]))
def rigs(request, tmp_path_factory):
    """Makes a rig in which the head is the only drafter."""
    kind, place = request.param

    @functools.cache
    def load(accuracy):
        path, head = counting_model(tmp_path_factory.mktemp("heads"), kind, accuracy)
        model = Model(path, plan(place, use_draft_head=True))
        model.place = place
        return model, head

    def make(accuracy, slots, ngrams=False, max_rollback=3, **options):
        model, head = load(accuracy)
        return LogitCheckRig(
            model, slots, head=head, max_rollback=max_rollback, ngrams=ngrams, **options
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StepTimes, "costs", flat_step_costs)
        yield make


@every_head
def test_concurrent_requests_get_the_models_own_replies(rigs, accuracy):
    rig = rigs(accuracy, 3)
    prompts = [text(0, 150) + text(seed, 9) for seed in range(1, 5)]
    jobs = [rig.submit(prompt, 40) for prompt in prompts]
    rig.drain()
    assert [rig.reply(job) for job in jobs] == [count_from(prompt, 40) for prompt in prompts]
    assert max(map(rig.error, jobs)) < NOISE < rig.error(jobs[0], change=155)
    activity = rig.scheduler.activity()
    min_rate, max_rate = {"always": (1, 1), "sometimes": (0.2, 0.9), "never": (0, 0)}[accuracy]
    assert min_rate <= activity.accepted / activity.drafted <= max_rate
    assert accuracy != "always" or activity.accepted > 100


def test_sampled_replies_are_the_same_with_a_head_beside_ngrams(rigs):
    replies = []
    for max_rollback, drafts in [(0, False), (0, True), (2, True)]:
        rig = rigs("sometimes", 2, ngrams=drafts, max_rollback=max_rollback)
        if not drafts:
            rig.backend.max_outputs = 1
        job = rig.submit(count_from([9], 30), 150, sampling=Sampling(2.0, top_k=2))
        # The same random numbers, without the seed that would rule the head out.
        rig.sequences[job].sampler._random.seed(0)
        rig.drain()
        assert bool(rig.scheduler.activity().accepted) == drafts
        assert rig.error(job) < NOISE
        replies.append(rig.reply(job))
    assert replies[0] == replies[1] == replies[2] != count_from([39], 150)


@every_head
def test_preemption_changes_no_reply(rigs, accuracy):
    rig = rigs(accuracy, 2, kv_cells=256)
    prompts = [text(seed, 90) for seed in range(2)]
    jobs = [rig.submit(prompt, 70) for prompt in prompts]
    rig.drain()
    assert [rig.reply(job) for job in jobs] == [count_from(prompt, 70) for prompt in prompts]
    assert max(map(rig.error, jobs)) < NOISE
    assert accuracy != "always" or rig.scheduler.activity().accepted > 90


@every_head
def test_a_grammar_overrules_the_head(rigs, accuracy):
    rig = rigs(accuracy, 1)
    grammar = Grammar("grammar", 'start: /[a-z]{12}/ "--0" /[0-9]{6}/')
    job = rig.ask([FIRST_BYTE + ord("a")], 40, grammar=grammar, endless=False)
    assert rig.text[job] == b"bcdefghijklm--0123456"
    assert rig.scheduler.activity().drafted


@every_head
def test_a_prompt_comes_back_from_disk_and_the_head_goes_on(rigs, accuracy, home):
    for _ in range(2):
        rig = rigs(accuracy, 1, disk_tier=DiskTier("key", None))
        job = rig.ask(text(0, 600), 20)
        rig.cache.close()
    assert rig.cached[job] > 550
    assert rig.reply(job) == count_from(text(0, 600), 20)
    assert rig.error(job) < NOISE
    assert accuracy != "always" or rig.scheduler.activity().accepted > 12


@pytest.mark.gpu
@pytest.mark.parametrize("rigs", [(kind, "whole") for kind in TARGETS], indirect=True, ids=str)
def test_a_head_on_a_gpu_changes_no_reply_and_its_state_is_restored(rigs):
    rig = rigs("sometimes", 2)
    prompts = [text(0, 40) + text(seed, 9) for seed in (1, 2)]
    jobs = [rig.submit(prompt, 16) for prompt in prompts]
    rig.drain()
    assert [rig.reply(job) for job in jobs] == [count_from(prompt, 16) for prompt in prompts]
    assert max(map(rig.error, jobs)) < NOISE
    assert 0 < rig.scheduler.activity().accepted < rig.scheduler.activity().drafted
    test_a_heads_state_is_saved_and_shared_with_a_prefix(rigs)


def test_a_heads_state_is_saved_and_shared_with_a_prefix(rigs):
    context = rigs("always", 4).backend
    tokens = text(0, 201)

    def feed(slot, start, end):
        for at in range(start, end, 100):
            context.decode([Feed(slot, at, tokens[at : min(end, at + 100)], 1)])

    def predicted(slot):
        rows = context.head.predict({slot: array("q", tokens)})
        # A GPU gives only the best tokens.
        return np.sort(rows.logits) if isinstance(rows, TopKLogits) else rows.copy()

    feed(0, 0, 150)
    checkpoint = context.save(0, checkpoint=True)
    feed(0, 150, 200)
    assert context.restore(1, context.save(0))
    assert context.resume(0, 2, 200, None)
    assert context.resume(0, 3, 150, checkpoint)
    feed(3, 150, 200)
    rows = [predicted(slot) for slot in range(4)]
    error = max(np.abs(row - rows[0]).max() for row in rows)
    # Without its KV cache (or its hidden state, if it has no cache), the logits differ far more.
    context.head.truncate(1, 0)
    context.head.skip_image(1, 200)
    if context.head._has_kv_cache:
        context.head._backlogs[1].hiddens = context.head._backlogs[0].hiddens[:]
    assert 5 * error < np.abs(predicted(1) - rows[0]).max()


@pytest.mark.parametrize("kind", TARGETS)
def test_a_head_loads_from_the_models_file_or_by_the_draft_option(session, tmp_path, kind):
    model, head = counting_model(tmp_path, kind)
    load = {"draft": None if kind == "mtp" else str(head), "ctx": 512}
    assert session.ask(model, max_tokens=60, load=load).message.text.endswith("@ABCDEF")
    [status] = session.registry.status()
    assert status.draft_head


def test_a_head_is_refused_as_a_model_and_for_another_model(session, tmp_path):
    (tmp_path / "other").mkdir()
    model, _ = counting_model(tmp_path, "mtp")
    _, head = counting_model(tmp_path / "other", "assistant")
    with pytest.raises(InvalidRequest, match="is a draft head"):
        session.ask(head)
    with pytest.raises(EngineError, match="is no draft head for"):
        session.ask(model, load={"draft": str(head)})
