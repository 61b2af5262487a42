"""The scheduler and the prefix cache, on a fake backend."""

import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fireside.runtime import machine
from fireside.runtime.engine import admission, disk, planner
from fireside.runtime.engine.archive import Archive
from fireside.runtime.engine.pace import Pace
from fireside.runtime.engine.sampler import Sampler, sample
from fireside.runtime.engine.slots import cells
from fireside.runtime.settings import Sampling
from tests.runtime.engine import fake
from tests.runtime.engine.fake import END, WIDTH, FakeBackend, Rig, logits_after


def text(seed, length):
    chance = random.Random(seed)
    return [chance.randrange(1, WIDTH) for _ in range(length)]


def alone(sequence):
    """The reply's tokens with no batching, caching or drafting."""
    job = sequence.job
    tokens = sequence.tokens[: sequence.prompt_length].tolist()
    sampler = Sampler(job.sampling, {})
    for index in range(job.max_tokens):
        row = logits_after(tokens, job.adapter)
        sampler.adjust(row, tokens, sequence.prompt_length)
        [token] = sample(row[None], [sampler.draw(index)])
        if token == END:
            break
        tokens.append(token)
    return bytes(tokens[sequence.prompt_length :])


def random_job(chance, rig, stems):
    earlier = [sequence.tokens.tolist() for sequence in rig.sequences if not sequence.tiles]
    stem = chance.choice(stems + earlier)
    stem = stem[: chance.choice([150, chance.randrange(150)])]
    tiles = {}
    if chance.random() < 0.15:
        tiles[len(stem)] = tile = SimpleNamespace(token=-chance.randint(1, 2), length=20, cells=20)
        stem += [tile.token] * tile.length
    sampling = Sampling(temperature=0)
    if chance.random() < 0.6:
        penalty = chance.choice([0, 0, 0.3])
        top_k = chance.choice([0, 3, 40])
        sampling = Sampling(1.0, top_k=top_k, frequency_penalty=penalty, seed=chance.randrange(99))
    prompt = stem + text(chance.random(), chance.choice([1, 1, 5, 40]))
    adapter = chance.choice(["", "", "", "a", "b"])
    length = chance.randint(1, 70)
    rig.submit(prompt, length, sampling=sampling, adapter=adapter, tiles=tiles, endless=False)


@pytest.mark.parametrize("seed", range(40))
def test_every_request_gets_the_tokens_it_would_get_alone(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(Pace, "costs", fake.cheap_drafts)
    chance = random.Random(seed)
    backend = FakeBackend(
        slots=chance.choice([1, 2, 5]),
        cells=chance.choice([290, 400, 2000]),
        max_tokens=chance.choice([4, 48, 512]),
        recurrent=seed % 3 == 0,
    )
    rig = Rig(backend, ram=chance.choice([0, 3000, 10**9]))
    stems = [text(stem, 150) for stem in range(3)]
    cancelled = set()
    while len(rig.sequences) < 20:
        for _ in range(chance.choice([0, 0, 0, 0, 1, 4])):
            random_job(chance, rig, stems)
        if rig.sequences and chance.random() < 0.1:
            cancelled.add(job := chance.randrange(len(rig.sequences)))
            rig.scheduler.cancel(job)
        rig.step()
        assert cells(rig.cache.slots) == backend.used
    rig.drain()

    for job, sequence in enumerate(rig.sequences):
        assert job in rig.finished or job in cancelled
        expected = alone(sequence)
        assert rig.text[job] == (
            expected if job in rig.finished else expected[: len(rig.text[job])]
        )
    assert not any(slot.busy for slot in rig.cache.slots)
    rig.cache.forget(None)
    assert backend.used == 0


either_kind = pytest.mark.parametrize("recurrent", [False, True])


@either_kind
def test_requests_that_arrive_together_read_a_common_prefix_once(recurrent):
    rig = Rig(FakeBackend(slots=8, recurrent=recurrent))
    jobs = [rig.submit([*text(0, 600), first, *text(first, 9)], 1) for first in range(1, 9)]
    rig.drain()
    assert rig.backend.fed == rig.backend.used == 600 + 8 * 10
    assert [rig.cached[job] for job in jobs] == [0] + [600] * 7


@either_kind
@pytest.mark.parametrize("slots", [1, 4])
def test_side_requests_do_not_evict_a_long_conversation(recurrent, slots):
    rig = Rig(FakeBackend(slots=slots, recurrent=recurrent))
    chat = text(0, 1000)
    rig.ask(chat)
    for side in range(1, 12):
        rig.ask(text(side, 20))
    # The next turn renders the end of the last prompt differently.
    assert rig.cached[rig.ask(chat[:-4] + text(99, 30))] >= 1000 - admission.CHECKPOINT_MARGIN


def test_saved_states_stay_within_their_limit():
    rig = Rig(FakeBackend(slots=1), ram=10_000)
    for seed in range(12):
        rig.ask(text(seed, 400))
    assert 0 < sum(snapshot.size for snapshot in rig.cache.snapshots) <= 10_000
    assert rig.cached[rig.ask(text(10, 400))] == 399
    assert rig.cached[rig.ask(text(0, 400))] < 10


@either_kind
def test_a_paused_request_resumes_without_reading_again(recurrent):
    rig = Rig(FakeBackend(cells=2048, recurrent=recurrent), drafters=lambda slot, seeded: [])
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
    rig = Rig(FakeBackend(max_tokens=64), drafters=lambda slot, seeded: [])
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


def restarted(rig=None, key="model", limit=None):
    if rig:
        rig.cache.close()
    return Rig(FakeBackend(), archive=Archive(key, limit))


def test_a_long_prompt_survives_a_restart_under_its_own_key(home):
    rig = restarted()
    rig.ask(text(0, 1000))
    rig.ask(text(1, 100))
    rig = restarted(rig)
    [file] = disk.files()
    assert file.stat().st_mode & 0o077 == file.parent.stat().st_mode & 0o077 == 0
    assert rig.cached[rig.ask(text(0, 1000), adapter="a")] == 0
    assert rig.cached[rig.ask(text(0, 1000))] == 999
    rig = restarted(rig, key="other")
    assert rig.cached[rig.ask(text(0, 1000))] == 0


def test_a_growing_chat_keeps_one_file(home):
    rig = restarted()
    for length in [600, 1200, 1800]:
        rig.ask(text(0, length))
        rig = restarted(rig)
    assert disk.usage()[0] == 1


def test_a_recurrent_model_learns_where_prompts_part_from_the_disk(home):
    cached = []
    for question in range(1, 4):
        rig = Rig(FakeBackend(recurrent=True), archive=Archive("model", None))
        cached.append(rig.cached[rig.ask([*text(0, 1000), question, *text(question, 60)])])
        rig.cache.close()
    assert cached == [0, 0, 1000]
    assert disk.usage()[0] == 1


def test_no_state_is_copied_when_memory_is_short(home, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 1000)
    rig = Rig(FakeBackend(slots=1), archive=Archive("model", None))
    for seed in range(2):
        rig.ask(text(seed, 1000))
    rig.cache.close()
    assert (rig.cache.snapshots, disk.files()) == ([], {})


@pytest.mark.parametrize("place", [3, 26, 200, -5, "cut"])
def test_a_damaged_entry_is_a_miss(home, place):
    rig = restarted()
    expected = rig.text[rig.ask(text(0, 1000))]
    rig.cache.close()
    [file] = disk.files()
    data = bytearray(file.read_bytes())
    if place == "cut":
        del data[-100:]
    else:
        data[place] ^= 1
    file.write_bytes(data)
    rig = restarted()
    job = rig.ask(text(0, 1000))
    assert (rig.cached[job], rig.text[job]) == (0, expected)
    assert not file.exists()


def test_the_disk_cache_keeps_to_its_limit(home):
    rig = restarted(limit=40_000)
    for seed in range(6):
        rig.ask(text(seed, 1000))
        rig = restarted(rig, limit=40_000)
    assert 0 < disk.usage()[1] <= 40_000
    assert rig.cached[rig.ask(text(5, 1000))] == 999


def test_private_prompts_and_forgotten_chats_are_not_on_disk(home):
    rig = restarted()
    rig.ask(text(0, 1000), disk_cache=False)
    rig.ask(text(1, 1000), chat_id="kept")
    rig.ask(text(2, 1000), chat_id="deleted")
    rig = restarted(rig)
    rig.ask(text(2, 1600), chat_id="deleted")
    rig.cache.forget("deleted")
    rig = restarted(rig)
    assert list(disk.files()) == list(disk.files("kept")) != []


def test_the_first_format_still_opens(home):
    folder = disk.folder() / "model"
    folder.mkdir(parents=True)
    shutil.copy(Path(__file__).parents[2] / "fixtures" / "prompt-cache-1.kv", folder)
    rig = restarted()
    assert rig.cached[rig.ask([1, 2, 3] * 200)] == 599
