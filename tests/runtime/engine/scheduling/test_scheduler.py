"""The scheduler's results and its policy, on a fake back end."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from fireside.runtime.core.settings import Sampling
from fireside.runtime.engine.cache.prefix import common_length
from fireside.runtime.engine.sampling.sampler import Sampler, sample
from fireside.runtime.engine.scheduling import admission, planner, scheduler
from fireside.runtime.engine.scheduling.pace import Pace
from fireside.runtime.engine.speculation.small_model import SmallModel
from fireside.templates.dialects import ThoughtStyle
from fireside.templates.prompt import Thought
from tests.support import fake_backend as fake
from tests.support.fake_backend import (
    END,
    KINDS,
    WIDTH,
    FakeBackend,
    Rig,
    image,
    logits_after,
    text,
)

every_kind = pytest.mark.parametrize("kind", KINDS)
CALLERS = ["owner", "owner", "client"]


def alone(sequence):
    """The reply's tokens with no batching, caching or drafting."""
    job = sequence.job
    tokens = sequence.tokens[: sequence.prompt_length].tolist()
    sampler = Sampler(job.sampling, {}, bytes)
    for index in range(job.max_tokens):
        row = logits_after(tokens, job.adapter)
        sampler.adjust(row, tokens, sequence.prompt_length)
        [token] = sample(row[None], sampler.draws(index, 1))
        if token == END:
            break
        tokens.append(token)
    return bytes(tokens[sequence.prompt_length :])


def sent_before(rig, sequence):
    """The longest prefix of its prompt that another request of its caller's has."""
    own = [s for s in rig.sequences if s is not sequence and s.job.caller == sequence.job.caller]
    return max((common_length(other.tokens, sequence.tokens) for other in own), default=0)


def random_job(chance, rig, stems):
    earlier = [sequence.tokens.tolist() for sequence in rig.sequences if not sequence.tiles]
    stem = chance.choice(stems + earlier)
    stem = stem[: chance.choice([150, chance.randrange(150)])]
    tiles = {}
    if chance.random() < 0.15:
        tiles[len(stem)] = tile = chance.choice([image(-1), image(-2, cells=45)])
        stem += [tile.token] * tile.length
    sampling = Sampling(temperature=0)
    if chance.random() < 0.6:
        penalty = chance.choice([0, 0, 0.3])
        top_k = chance.choice([0, 3, 40])
        sampling = Sampling(1.0, top_k=top_k, frequency_penalty=penalty, seed=chance.randrange(99))
    prompt = stem + text(chance.random(), chance.choice([1, 1, 5, 40]))
    adapter = chance.choice(["", "", "", "a", "b"])
    length = chance.randint(1, 70)
    fields = {"sampling": sampling, "adapter": adapter, "caller": chance.choice(CALLERS)}
    rig.submit(prompt, length, tiles=tiles, endless=False, **fields)


@pytest.mark.parametrize("seed", range(40))
def test_every_request_gets_the_tokens_it_would_get_alone(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(Pace, "costs", fake.cheap_drafts)
    chance = random.Random(seed)
    backend = FakeBackend(
        slots=chance.choice([1, 2, 5]),
        cells=chance.choice([320, 400, 2000]),
        max_tokens=chance.choice([4, 48, 512]),
        kind=KINDS[seed % 3],
        undo=chance.choice([0, 2]),
    )
    small = SmallModel(FakeBackend(backend.slots, cells=300), WIDTH) if seed % 4 == 1 else None
    rig = Rig(backend, ram=chance.choice([0, 3000, 10**9]), predictor=small)
    stems = [text(stem, 150) for stem in range(3)]
    cancelled = set()
    while len(rig.sequences) < 20:
        for _ in range(chance.choice([0, 0, 0, 0, 1, 4])):
            random_job(chance, rig, stems)
        if rig.sequences and chance.random() < 0.1:
            cancelled.add(job := chance.randrange(len(rig.sequences)))
            rig.scheduler.cancel(job)
        rig.step()
        assert rig.cache.cells() == len(backend.positions)
    rig.drain()

    for job, sequence in enumerate(rig.sequences):
        assert job in rig.finished or job in cancelled
        expected = alone(sequence)
        assert rig.text[job] == (
            expected if job in rig.finished else expected[: len(rig.text[job])]
        )
        assert rig.cached.get(job, 0) <= sequence.extra_cells() + sent_before(rig, sequence)
    assert not any(slot.busy for slot in rig.cache.slots)
    rig.cache.forget(None)
    assert backend.used == 0


@every_kind
def test_requests_that_arrive_together_prefill_a_common_prefix_once(kind):
    rig = Rig(FakeBackend(slots=8, kind=kind))
    jobs = [rig.submit([*text(0, 600), first, *text(first, 9)], 1) for first in range(1, 9)]
    rig.drain()
    assert rig.backend.fed == rig.backend.used == 600 + 8 * 10
    assert [rig.cached[job] for job in jobs] == [0] + [600] * 7


@every_kind
def test_a_preempted_request_resumes_without_a_second_prefill(kind):
    rig = Rig(FakeBackend(cells=2048, kind=kind), ngrams=False)
    jobs = [rig.submit(text(seed, 900), 500) for seed in range(2)]
    rig.drain()
    assert [len(rig.text[job]) for job in jobs] == [500, 500]
    assert rig.backend.fed == 2 * 1399
    assert max(map(len, rig.backend.steps)) == 2


def test_a_crowd_with_common_prefixes_never_spins_on_a_full_pool(monkeypatch):
    # Replies that loop, so that long drafts fill the pool's last cells.
    monkeypatch.setattr(fake, "logits_after", lambda tokens, adapter: np.eye(WIDTH)[3])
    monkeypatch.setattr(Pace, "costs", fake.cheap_drafts)
    for seed in (23, 37, 42):
        chance, rig = random.Random(seed), Rig(FakeBackend(slots=16, cells=1024), ram=10**6)
        for _ in range(60):
            stem = [5] * 10 + [chance.choice([1, 2, 3])] * chance.randrange(200)
            rig.submit(stem + text(chance.random(), 50), chance.randint(1, 60))
        rig.drain()
        assert len(rig.finished) == 60


def test_a_short_request_overtakes_a_long_prompt_and_streams_keep_flowing():
    rig = Rig(FakeBackend(max_tokens=64), ngrams=False)
    stream = rig.submit(text(0, 5), 200)
    rig.step()
    long = rig.submit(text(1, 2000))
    rig.step()
    short = rig.submit(text(2, 20), 2)
    for _ in range(3):
        rig.step()
    assert rig.finished == [short]
    assert not rig.text[long]
    assert len(rig.text[stream]) == 5


def test_drafts_save_steps_on_repeated_text_and_stop_on_fresh_text():
    rig = Rig(FakeBackend())
    rig.ask(text(0, 20), 300, sampling=Sampling(temperature=0, seed=1))
    assert len(rig.backend.steps) < 200
    rig = Rig(FakeBackend())
    rig.ask(text(0, 20), 300, sampling=Sampling(temperature=1000, seed=1))
    assert rig.scheduler.activity().drafted < 30


def test_adapters_take_turns_and_share_nothing(monkeypatch):
    monkeypatch.setattr(planner, "TURN_SECONDS", 0)
    rig = Rig(FakeBackend())
    jobs = [rig.submit(text(0, 50), 100, adapter=name) for name in ["", "a", "b"]]
    for _ in range(3):
        rig.step()
    assert [(len(rig.text[job]), rig.cached[job]) for job in jobs] == [(1, 0)] * 3


def test_a_request_waits_until_the_pool_has_room_for_its_prompt():
    rig = Rig(FakeBackend(cells=1000), ngrams=False)
    first, second = (rig.submit(text(seed, 600), 10) for seed in range(2))
    while first not in rig.finished:
        assert second not in rig.cached
        rig.step()
    rig.drain()
    assert rig.finished == [first, second]


def test_an_image_counts_by_its_cells_for_admission_and_usage():
    tile = image(length=10, cells=300)
    rig = Rig(FakeBackend(cells=500), ngrams=False)
    prompt = [1, *[tile.token] * 10, 2]
    for first in (1, 3):
        rig.submit([first, *prompt[1:]], 10, tiles={1: tile})
    rig.step()
    assert list(rig.cached) == [0]
    rig.drain()
    assert rig.finished == [0, 1]
    assert rig.cached[rig.ask([3, *prompt[1:]], tiles={1: tile})] == 301


def test_short_prompts_that_never_stop_coming_do_not_starve_a_long_one():
    rig = Rig(FakeBackend(max_tokens=64), ngrams=False)
    long = rig.submit(text(0, 640), 1)
    for seed in range(1, 40):
        rig.submit(text(seed, 64), 1)
        rig.step()
    assert long in rig.finished
    assert rig.finished[0] != long


def test_small_requests_do_not_starve_a_large_one_of_room():
    rig = Rig(FakeBackend(cells=500), ngrams=False)
    rig.submit(text(0, 100), 5)
    rig.step()
    large = rig.submit(text(1, 420), 1)
    for seed in range(2, 30):
        rig.submit(text(seed, 100), 5)
        rig.step()
    assert large in rig.finished


def test_a_preempted_request_stays_out_until_another_ends(monkeypatch):
    # As if the back end needed more cells than admission knows of, as a sliding window can.
    monkeypatch.setattr(admission, "cells_needed", lambda *_: 0)
    rig = Rig(FakeBackend(cells=300), ngrams=False)
    for seed in range(2):
        rig.submit(text(seed, 100), 150)
    rig.drain()
    assert rig.finished == [0, 1]
    assert rig.backend.refused <= 3


def test_asking_whether_to_wait_for_a_prefix_changes_no_request():
    rig = Rig(FakeBackend(max_tokens=64))
    rig.submit(text(0, 600))
    rig.step()
    rig.submit([*text(0, 500), 0, 0])
    first, second = rig.sequences
    assert admission.coming_prefix(second, [first], rig.cache) == (first, 500)
    assert first.boundaries == set()


def test_streams_get_as_much_time_as_the_images_beside_them(monkeypatch):
    rig = Rig(FakeBackend(), ngrams=False)
    images = []
    decode_image = rig.backend.decode_image
    rig.backend.decode_image = lambda *arguments: (images.append(1), decode_image(*arguments))[1]
    # An image takes as long as ten steps.
    clock = SimpleNamespace(monotonic=lambda: 10 * len(images) + len(rig.backend.steps))
    for module in (scheduler, planner):
        monkeypatch.setattr(module, "time", clock)
    stream = rig.submit(text(0, 5), 200)
    rig.step()
    tiles = {at: image(-1 - at) for at in range(0, 80, 20)}
    rig.submit([tile.token for tile in tiles.values() for _ in range(20)] + [1], tiles=tiles)
    while len(images) < 4:
        rig.step()
    assert len(rig.text[stream]) == 1 + 3 * 10


@pytest.mark.parametrize("sampling", [Sampling(temperature=0), Sampling(1.0, repeat_penalty=1.1)])
def test_tokens_that_the_model_bans_are_never_chosen(sampling):
    banned = list(range(1, WIDTH, 2))
    free, bound = Rig(FakeBackend()), Rig(FakeBackend(), banned=banned)
    assert set(free.reply(free.ask(text(0, 9), 100, sampling=sampling))) & set(banned)
    assert not set(bound.reply(bound.ask(text(0, 9), 100, sampling=sampling))) & set(banned)


def test_a_thought_that_ends_inside_a_draft_does_not_start_again(monkeypatch):
    """Its opener is banned from there on, which takes a row that the step did not ask for."""
    monkeypatch.setattr(Pace, "costs", fake.cheap_drafts)
    cycle = [1, 2, 3, 4, 5, 6, 7]

    def cycling(tokens, adapter):
        row = np.arange(WIDTH, dtype=np.float32)
        row[tokens[-1] % 7 + 1] = 99
        return row

    monkeypatch.setattr(fake, "logits_after", cycling)
    rig = Rig(FakeBackend())
    rig.vocabulary.special = frozenset({5, 6})
    job = rig.ask(cycle * 9, 200, thought=Thought(ThoughtStyle("", "\x06", "\x05"), open=True))
    assert any(5 in feed.draft for feeds in rig.backend.steps for feed in feeds)
    assert rig.reply(job)[:6] == [1, 2, 3, 4, 5, WIDTH - 1]
