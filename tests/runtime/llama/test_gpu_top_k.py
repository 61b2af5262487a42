"""Top-k on the device against whole rows, in llama.cpp. The CPU can stand in for a discrete GPU."""

import random
from array import array

import numpy as np
import pytest

from bench.models import tiny_model
from fireside.runtime.core.settings import Sampling
from fireside.runtime.engine.draft_models import load_head
from fireside.runtime.engine.sampling.sampler import top_tokens
from fireside.runtime.engine.scheduling.step_times import StepTimes
from fireside.runtime.engine.speculation.ngrams import NgramDrafter
from fireside.runtime.llama import gpu_top_k
from fireside.runtime.llama.backend import Feed, LogitsRequest, TopKLogits
from fireside.runtime.llama.context import Context
from fireside.runtime.llama.dry_run import DryRunModel
from fireside.runtime.llama.graph import call
from fireside.runtime.llama.library import capture_log
from fireside.runtime.llama.model import Model
from fireside.runtime.llama.vocabulary import Vocabulary
from fireside.runtime.store.header import read_header
from fireside.templates.prompt import Grammar
from tests.support.fake_backend import Rig, flat_step_costs
from tests.support.heads import FIRST_BYTE, TARGETS, counting_model
from tests.support.placements import plan, with_placements
from tests.support.random_models import TOKENS, random_model

LETTERS = Grammar("grammar", "start: /[a-z]{20}/")


@pytest.fixture(scope="module", params=with_placements(["llama", "qwen35"]))
def model(request, tmp_path_factory):
    kind, place = request.param
    model = Model(random_model(tmp_path_factory.mktemp("models") / "m.gguf", kind), plan(place))
    model.place = place
    return model


@pytest.fixture
def set_gpu_top_k(monkeypatch):
    """Turns top-k on the device on or off for the contexts that are opened next."""

    def switch(place, on):
        names = set(plan(place).devices or ["CPU"])
        monkeypatch.setattr(gpu_top_k, "discrete_gpus", lambda: names if on else set())

    return switch


def plain_and_top_k(model, set_gpu_top_k):
    for on in (False, True):
        set_gpu_top_k(model.place, on)
        yield Context(model, plan(model.place, slots=4, max_rollback=3))


def feeds_of(lengths, position=0):
    return [
        Feed(slot, position, list(range(10 * slot + 9, 10 * slot + 9 + length)), length)
        for slot, length in enumerate(lengths)
    ]


@pytest.mark.parametrize("whole", [(), (1, 4)])
@pytest.mark.parametrize("lengths", [(2, 2, 2), (4, 1, 9, 2)])
def test_top_k_gives_the_best_of_each_row(model, set_gpu_top_k, lengths, whole):
    plain, top_k = plain_and_top_k(model, set_gpu_top_k)
    logits = plain.decode(feeds_of(lengths), LogitsRequest(20, whole))
    rows = top_k.decode(feeds_of(lengths), LogitsRequest(20, whole))
    assert logits.shape == (sum(lengths), TOKENS)
    assert np.array_equal(top_tokens(rows, 20), top_tokens(logits, 20))
    # Uneven feeds take a hybrid several micro-batches.
    if whole and model.recurrent and len(set(lengths)) > 1:
        assert np.array_equal(rows, logits)
    else:
        assert rows.tokens.shape == (sum(lengths), 20)
        assert np.array_equal(list(rows.full_rows.values()), [logits[row] for row in whole])


@pytest.mark.parametrize("target", with_placements(["llama"], on_gpu=["whole"]))
def test_a_wide_vocabulary_gets_top_k_up_to_the_largest_k(target, set_gpu_top_k, tmp_path):
    """A GPU's top-k takes several passes over such rows, and another kernel for a long list."""
    model = Model(tiny_model(tmp_path, 5003), plan(target[1]))
    model.place = target[1]
    plain, top_k = plain_and_top_k(model, set_gpu_top_k)
    for position, k in enumerate([2, 136, gpu_top_k.MAX_K, gpu_top_k.MAX_K + 1]):
        feeds = feeds_of([1, 1], position)
        rows = top_k.decode(feeds, LogitsRequest(k))
        assert isinstance(rows, TopKLogits) == (k <= gpu_top_k.MAX_K)
        assert np.array_equal(top_tokens(rows, k)[1], top_tokens(plain.decode(feeds), k)[1])


def test_only_what_is_requested_is_copied_and_no_graph_is_reserved(
    model, set_gpu_top_k, monkeypatch
):
    _, context = plain_and_top_k(model, set_gpu_top_k)
    fetch, copied = gpu_top_k._fetch, []
    monkeypatch.setattr(gpu_top_k, "_fetch", lambda *call: (copied.append(call[-1]), fetch(*call)))
    with capture_log() as log:
        for position, whole in enumerate([(), (2,), ()]):
            copied.clear()
            context.decode(feeds_of([1] * 4, position), LogitsRequest(10, whole))
            assert sum(copied) == 4 * 10 * 8 + len(whole) * TOKENS * 4
    assert "reserv" not in "".join(log)


def test_a_device_without_top_k_gives_whole_rows(model, set_gpu_top_k, monkeypatch):
    plain, top_k = plain_and_top_k(model, set_gpu_top_k)
    monkeypatch.setattr(gpu_top_k, "_supports", lambda backend, node: False)
    assert np.array_equal(
        top_k.decode(feeds_of([2, 1]), LogitsRequest(5)), plain.decode(feeds_of([2, 1]))
    )


def repeat_last_token(drafter, streams, drafts):
    for slot, draft in drafts.items():
        for _ in range(slot % 3):
            draft.add(streams[slot][-1], -1)


def test_concurrent_replies_are_the_same_as_from_whole_rows(model, set_gpu_top_k, monkeypatch):
    # Both runs must make the same batches, so neither may follow the clock.
    monkeypatch.setattr(StepTimes, "costs", flat_step_costs)
    monkeypatch.setattr(StepTimes, "record_prefill", lambda *timing: None)
    monkeypatch.setattr(StepTimes, "record_decode", lambda *timing: None)
    monkeypatch.setattr(NgramDrafter, "draft", repeat_last_token)
    banned = random.Random(0).sample(range(140, TOKENS), 50)
    requests = [
        (30, {"sampling": Sampling(0)}),
        (24, {"sampling": Sampling(1.5, top_k=40, top_p=0.95, seed=1)}),
        (30, {"sampling": Sampling(1, top_k=2, seed=2)}),
        (4, {"sampling": Sampling(1, top_k=40, seed=3), "grammar": LETTERS}),
        (3, {"sampling": Sampling(1, top_k=200, seed=4)}),
        (3, {"sampling": Sampling(1, top_k=5, seed=5, presence_penalty=1), "logit_bias": {50: 3}}),
        (3, {"sampling": Sampling(1, top_k=5, seed=6), "logprobs": 3}),
    ]
    replies, kinds = [], []
    for context in plain_and_top_k(model, set_gpu_top_k):
        rig = Rig(context, vocabulary=Vocabulary(model.pointer), banned=banned)
        decode = context.decode
        context.decode = lambda *step, decode=decode: (kinds.append(decode(*step)), kinds[-1])[1]
        rig.vocabulary.grammar_tokenizer()
        jobs = [
            rig.submit([20 + number] * (3 + number), length, **fields)
            for number, (length, fields) in enumerate(requests)
        ]
        rig.drain()
        replies.append([rig.reply(job) for job in jobs])
        assert rig.scheduler.activity().drafted
    assert replies[0] == replies[1]
    assert [len(reply) for reply in replies[1]] == [length for length, _ in requests]
    assert not set(banned) & {token for reply in replies[1] for token in reply}
    assert {bool(rows.full_rows) for rows in kinds if isinstance(rows, TopKLogits)} == {False, True}


@pytest.mark.parametrize("target", with_placements(TARGETS, on_gpu=["whole"]))
def test_a_head_gives_its_best_two(target, set_gpu_top_k, tmp_path):
    kind, place = target
    path, head = counting_model(tmp_path, kind, "always")
    load_plan = plan(place, slots=2, use_draft_head=True)
    model, results = Model(path, load_plan), []
    streams = {slot: array("q", range(FIRST_BYTE + slot, FIRST_BYTE + 9)) for slot in (0, 1)}
    for on in (False, True):
        set_gpu_top_k(place, on)
        context = Context(model, load_plan)
        draft_model = load_head(head, model, context, load_plan)
        context.decode([Feed(slot, 0, tokens[:-1].tolist(), 1) for slot, tokens in streams.items()])
        rows = draft_model.predict(streams)
        assert isinstance(rows, TopKLogits) == on
        tokens, logits = top_tokens(rows, 2)
        results.append((tokens[:, 0].tolist(), logits.tolist()))
        context.close()
    assert results[0] == results[1]


def test_the_fit_counts_the_memory_of_top_k(model, set_gpu_top_k):
    costs = []
    for on in (False, True):
        set_gpu_top_k(model.place, on)
        dry_run = DryRunModel(model.path, read_header(model.path), "f16", plan(model.place).devices)
        costs.append(dry_run.context_cost(2048, 4, 0, False).compute_bytes)
        dry_run.close()
    context = Context(model, plan(model.place, slots=4))
    buffer = call("backend_buffer_get_size", context._logits._gpu_top_k._device_buffer)
    scratch = context.max_outputs * TOKENS * 4
    assert costs[1] - costs[0] == (0 if model.place == "cpu" else buffer + scratch)


def test_top_k_is_on_by_default_only_on_a_discrete_gpu(model):
    rows = Context(model, plan(model.place)).decode(feeds_of([1]), LogitsRequest(5))
    discrete = set(plan(model.place).devices) & gpu_top_k.discrete_gpus()
    assert isinstance(rows, TopKLogits) == bool(discrete)
