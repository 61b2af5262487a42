"""The scheduler's results and its policy, on a fake backend."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from fireside.runtime.core.settings import Sampling
from fireside.runtime.engine.cache.prefix import common_prefix_length
from fireside.runtime.engine.sampling.sampler import Sampler, sample
from fireside.runtime.engine.scheduling import admission, planner, scheduler
from fireside.runtime.engine.scheduling.step_times import StepTimes
from fireside.runtime.engine.speculation.standalone import StandaloneDraftModel
from fireside.templates.dialects import ThinkingStyle
from fireside.templates.prompt import ThinkingConfig
from tests.support import fake_backend as fake
from tests.support.fake_backend import (
    CACHE_KINDS,
    EOS,
    VOCAB_SIZE,
    FakeBackend,
    Rig,
    image_chunk,
    logits_after,
    random_tokens,
)

for_each_cache_kind = pytest.mark.parametrize("kind", CACHE_KINDS)
CALLERS = ["owner", "owner", "client"]


def reference_reply(sequence):
    """Generate the reply with no batching, caching or drafting."""
    job = sequence.job
    tokens = sequence.tokens[: sequence.num_prompt_tokens].tolist()
    sampler = Sampler(job.sampling, {}, bytes)
    for index in range(0 if job.prefill_only else job.max_tokens):
        row = logits_after(tokens, job.adapter)
        sampler.apply_penalties(row, tokens, sequence.num_prompt_tokens)
        [token] = sample(row[None], sampler.row_params(index, 1))
        if token == EOS:
            break
        tokens.append(token)
    return bytes(tokens[sequence.num_prompt_tokens :])


def longest_shared_prefix(rig, sequence):
    """Return its longest common prefix with another request from the same caller."""
    own = [s for s in rig.sequences if s is not sequence and s.job.caller == sequence.job.caller]
    return max((common_prefix_length(other.tokens, sequence.tokens) for other in own), default=0)


def submit_random_job(rng, rig, prefixes):
    earlier = [sequence.tokens.tolist() for sequence in rig.sequences if not sequence.images]
    prefix = rng.choice(prefixes + earlier)
    prefix = prefix[: rng.choice([150, rng.randrange(150)])]
    images = {}
    if rng.random() < 0.15:
        images[len(prefix)] = chunk = rng.choice([image_chunk(-1), image_chunk(-2, num_cells=45)])
        prefix += [chunk.token] * chunk.num_positions
    sampling = Sampling(temperature=0)
    if rng.random() < 0.6:
        penalty = rng.choice([0, 0, 0.3])
        top_k = rng.choice([0, 3, 40])
        sampling = Sampling(1.0, top_k=top_k, frequency_penalty=penalty, seed=rng.randrange(99))
    prompt = prefix + random_tokens(rng.random(), rng.choice([1, 1, 5, 40]))
    adapter = rng.choice(["", "", "", "a", "b"])
    length = rng.randint(1, 70)
    fields = {"sampling": sampling, "adapter": adapter, "caller": rng.choice(CALLERS)}
    fields |= {"prefill_only": rng.random() < 0.25, "chat_id": rng.choice("xy")}
    rig.submit(prompt, length, images=images, endless=False, **fields)


@pytest.mark.parametrize("seed", range(40))
def test_every_request_gets_the_tokens_it_would_get_alone(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(StepTimes, "costs", fake.flat_step_costs)
    rng = random.Random(seed)
    backend = FakeBackend(
        num_slots=rng.choice([1, 2, 5]),
        num_cells=rng.choice([320, 400, 2000]),
        max_batch_tokens=rng.choice([4, 48, 512]),
        kind=CACHE_KINDS[seed % 3],
        max_rollback=rng.choice([0, 2]),
    )
    draft_model = (
        StandaloneDraftModel(FakeBackend(backend.num_slots, num_cells=300), VOCAB_SIZE)
        if seed % 4 == 1
        else None
    )
    rig = Rig(backend, max_ram_bytes=rng.choice([0, 3000, 10**9]), draft_model=draft_model)
    prefixes = [random_tokens(prefix, 150) for prefix in range(3)]
    cancelled = set()
    while len(rig.sequences) < 25:
        for _ in range(rng.choice([0, 0, 0, 0, 1, 4])):
            submit_random_job(rng, rig, prefixes)
        if rig.sequences and rng.random() < 0.1:
            cancelled.add(job := rng.randrange(len(rig.sequences)))
            rig.scheduler.cancel(job)
        rig.step()
        assert rig.cache.num_used_cells() == len(backend.positions)
        active = [*rig.scheduler.running, *rig.scheduler.waiting]
        assert len(active) == 1 or not any(each.job.prefill_only for each in active)
    rig.drain()

    for job, sequence in enumerate(rig.sequences):
        # A prefill-only job fails if the cells that it needs hold another chat's prefix.
        assert job in rig.finished or job in cancelled or sequence.job.prefill_only
        expected = reference_reply(sequence)
        assert rig.text[job] == (
            expected if job in rig.finished else expected[: len(rig.text[job])]
        )
        assert rig.cached.get(job, 0) <= sequence.extra_image_cells() + longest_shared_prefix(
            rig, sequence
        )
    assert not any(slot.busy for slot in rig.cache.slots)
    rig.cache.forget(None)
    assert backend.num_used_cells == 0


@pytest.mark.parametrize("seed", range(12))
def test_when_ram_is_short_only_a_request_that_cannot_fit_alone_fails(seed):
    rng = random.Random(seed)
    backend = FakeBackend(rng.choice([2, 5]), kind=CACHE_KINDS[seed % 3], max_batch_tokens=48)
    backend.num_ram_cells = 190
    rig = Rig(backend)
    prefixes = [random_tokens(prefix, 150) for prefix in range(3)]
    while len(rig.sequences) < 25:
        for _ in range(rng.choice([0, 0, 0, 0, 1, 4])):
            submit_random_job(rng, rig, prefixes)
        rig.step()
        assert backend.num_used_cells <= backend.num_ram_cells
        if rng.random() < 0.2:
            rig.scheduler.memory.trim()
    rig.drain()

    for job, sequence in enumerate(rig.sequences):
        expected = reference_reply(sequence)
        if job in rig.failures:
            num_cells = sequence.num_prompt_tokens + sequence.extra_image_cells()
            assert num_cells + sequence.job.max_tokens > backend.num_ram_cells
            assert not sequence.job.prefill_only and expected.startswith(rig.text[job])
        else:
            assert job in rig.finished and rig.text[job] == expected


@for_each_cache_kind
def test_requests_that_arrive_together_prefill_a_common_prefix_once(kind):
    rig = Rig(FakeBackend(num_slots=8, kind=kind))
    jobs = [
        rig.submit([*random_tokens(0, 600), first, *random_tokens(first, 9)], 1)
        for first in range(1, 9)
    ]
    rig.drain()
    assert rig.backend.num_fed_tokens == rig.backend.num_used_cells == 600 + 8 * 10
    assert [rig.cached[job] for job in jobs] == [0] + [600] * 7


@for_each_cache_kind
def test_a_preempted_request_resumes_without_a_second_prefill(kind):
    rig = Rig(FakeBackend(num_cells=2048, kind=kind), ngrams=False)
    jobs = [rig.submit(random_tokens(seed, 900), 500) for seed in range(2)]
    rig.drain()
    assert [len(rig.text[job]) for job in jobs] == [500, 500]
    assert rig.backend.num_fed_tokens == 2 * 1399
    assert max(map(len, rig.backend.steps)) == 2


def test_many_requests_with_common_prefixes_do_not_livelock_on_a_full_pool(monkeypatch):
    # Replies that loop, so that long drafts fill the pool's last cells.
    monkeypatch.setattr(fake, "logits_after", lambda tokens, adapter: np.eye(VOCAB_SIZE)[3])
    monkeypatch.setattr(StepTimes, "costs", fake.flat_step_costs)
    for seed in (23, 37, 42):
        rng, rig = (
            random.Random(seed),
            Rig(FakeBackend(num_slots=16, num_cells=1024), max_ram_bytes=10**6),
        )
        for _ in range(60):
            prefix = [5] * 10 + [rng.choice([1, 2, 3])] * rng.randrange(200)
            rig.submit(prefix + random_tokens(rng.random(), 50), rng.randint(1, 60))
        rig.drain()
        assert len(rig.finished) == 60


def test_a_short_prompt_overtakes_a_long_one_and_decoding_continues():
    rig = Rig(FakeBackend(max_batch_tokens=64), ngrams=False)
    decoding = rig.submit(random_tokens(0, 5), 200)
    rig.step()
    long = rig.submit(random_tokens(1, 2000))
    rig.step()
    short = rig.submit(random_tokens(2, 20), 2)
    for _ in range(3):
        rig.step()
    assert rig.finished == [short]
    assert not rig.text[long]
    assert len(rig.text[decoding]) == 5


def test_drafts_save_steps_on_repeated_text_and_stop_on_fresh_text():
    rig = Rig(FakeBackend())
    rig.ask(random_tokens(0, 20), 300, sampling=Sampling(temperature=0, seed=1))
    assert len(rig.backend.steps) < 200
    rig = Rig(FakeBackend())
    rig.ask(random_tokens(0, 20), 300, sampling=Sampling(temperature=1000, seed=1))
    assert rig.scheduler.activity().drafted < 30


def test_adapters_take_turns_and_share_nothing(monkeypatch):
    monkeypatch.setattr(planner, "ADAPTER_TIME_SLICE_S", 0)
    rig = Rig(FakeBackend())
    jobs = [rig.submit(random_tokens(0, 50), 100, adapter=name) for name in ["", "a", "b"]]
    for _ in range(3):
        rig.step()
    assert [(len(rig.text[job]), rig.cached[job]) for job in jobs] == [(1, 0)] * 3


def test_a_request_waits_until_the_pool_has_cells_for_its_prompt():
    rig = Rig(FakeBackend(num_cells=1000), ngrams=False)
    first, second = (rig.submit(random_tokens(seed, 600), 10) for seed in range(2))
    while first not in rig.finished:
        assert second not in rig.cached
        rig.step()
    rig.drain()
    assert rig.finished == [first, second]


def test_an_image_counts_by_its_cells_for_admission_and_usage():
    chunk = image_chunk(num_positions=10, num_cells=300)
    rig = Rig(FakeBackend(num_cells=500), ngrams=False)
    prompt = [1, *[chunk.token] * 10, 2]
    for first in (1, 3):
        rig.submit([first, *prompt[1:]], 10, images={1: chunk})
    rig.step()
    assert list(rig.cached) == [0]
    rig.drain()
    assert rig.finished == [0, 1]
    assert rig.cached[rig.ask([3, *prompt[1:]], images={1: chunk})] == 301


def test_a_steady_flow_of_short_prompts_does_not_starve_a_long_one():
    rig = Rig(FakeBackend(max_batch_tokens=64), ngrams=False)
    long = rig.submit(random_tokens(0, 640), 1)
    for seed in range(1, 40):
        rig.submit(random_tokens(seed, 64), 1)
        rig.step()
    assert long in rig.finished
    assert rig.finished[0] != long


def test_small_requests_do_not_starve_a_large_one_of_cells():
    rig = Rig(FakeBackend(num_cells=500), ngrams=False)
    rig.submit(random_tokens(0, 100), 5)
    rig.step()
    large = rig.submit(random_tokens(1, 420), 1)
    for seed in range(2, 30):
        rig.submit(random_tokens(seed, 100), 5)
        rig.step()
    assert large in rig.finished


def test_a_preempted_request_is_not_readmitted_until_another_ends(monkeypatch):
    # As if the backend needed more cells than admission knows of, as a sliding window can.
    monkeypatch.setattr(admission, "cells_needed", lambda *_: 0)
    rig = Rig(FakeBackend(num_cells=300), ngrams=False)
    for seed in range(2):
        rig.submit(random_tokens(seed, 100), 150)
    rig.drain()
    assert rig.finished == [0, 1]
    assert rig.backend.num_refusals <= 3


def test_finding_an_inflight_prefix_changes_no_sequence():
    rig = Rig(FakeBackend(max_batch_tokens=64))
    rig.submit(random_tokens(0, 600))
    rig.step()
    rig.submit([*random_tokens(0, 500), 0, 0])
    first, second = rig.sequences
    assert admission.find_inflight_prefix(second, [first], rig.cache) == (first, 500)
    assert first.chunk_boundaries == set()


def test_decoding_gets_as_much_time_as_image_prefill(monkeypatch):
    rig = Rig(FakeBackend(), ngrams=False)
    encoded = []
    decode_image = rig.backend.decode_image
    rig.backend.decode_image = lambda *arguments: (encoded.append(1), decode_image(*arguments))[1]
    # An image takes as long as ten steps.
    clock = SimpleNamespace(perf_counter=lambda: 10 * len(encoded) + len(rig.backend.steps))
    for module in (scheduler, planner):
        monkeypatch.setattr(module, "time", clock)
    decoding = rig.submit(random_tokens(0, 5), 200)
    rig.step()
    images = {at: image_chunk(-1 - at) for at in range(0, 80, 20)}
    rig.submit([chunk.token for chunk in images.values() for _ in range(20)] + [1], images=images)
    while len(encoded) < 4:
        rig.step()
    assert len(rig.text[decoding]) == 1 + 3 * 10


@pytest.mark.parametrize("sampling", [Sampling(temperature=0), Sampling(1.0, repeat_penalty=1.1)])
def test_tokens_that_the_model_bans_are_never_chosen(sampling):
    banned = list(range(1, VOCAB_SIZE, 2))
    unrestricted, restricted = Rig(FakeBackend()), Rig(FakeBackend(), banned=banned)
    assert set(
        unrestricted.reply(unrestricted.ask(random_tokens(0, 9), 100, sampling=sampling))
    ) & set(banned)
    assert not set(
        restricted.reply(restricted.ask(random_tokens(0, 9), 100, sampling=sampling))
    ) & set(banned)


def test_a_thought_that_ends_inside_a_draft_does_not_start_again(monkeypatch):
    """The opener is masked from there on, which needs a full row that the step did not request."""
    monkeypatch.setattr(StepTimes, "costs", fake.flat_step_costs)
    cycle = [1, 2, 3, 4, 5, 6, 7]

    def cycling(tokens, adapter):
        row = np.arange(VOCAB_SIZE, dtype=np.float32)
        row[tokens[-1] % 7 + 1] = 99
        return row

    monkeypatch.setattr(fake, "logits_after", cycling)
    rig = Rig(FakeBackend())
    rig.vocabulary.special = frozenset({5, 6})
    job = rig.ask(
        cycle * 9, 200, thought=ThinkingConfig(ThinkingStyle("", "\x06", "\x05"), open=True)
    )
    assert any(5 in feed.draft for feeds in rig.backend.steps for feed in feeds)
    assert rig.reply(job)[:6] == [1, 2, 3, 4, 5, VOCAB_SIZE - 1]
