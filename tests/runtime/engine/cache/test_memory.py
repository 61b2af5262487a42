"""Which prefixes and requests give way when RAM is short, on a fake backend."""

import pytest

from fireside.runtime.core import hardware
from fireside.runtime.engine.cache import memory
from fireside.runtime.engine.cache.disk_tier import DiskTier
from tests.support.fake_backend import CACHE_KINDS, FakeBackend, Rig, image_chunk, random_tokens

for_each_cache_kind = pytest.mark.parametrize("kind", CACHE_KINDS)


def rig_with_ram(num_cells, kind="full", num_slots=4, **options):
    backend = FakeBackend(num_slots, kind=kind, max_batch_tokens=32)
    backend.num_ram_cells = num_cells
    return Rig(backend, ngrams=False, **options)


def cached_chats(rig):
    prefixes = [*rig.cache.slots, *rig.cache.snapshots]
    return {prefix.chat_id for prefix in prefixes if prefix.tokens}


def ask_in_chats(rig, names, num_tokens=100):
    for name in names:
        rig.ask(random_tokens(name, num_tokens), 1, chat_id=name)


def be_short_beyond(rig, num_cells, monkeypatch):
    """Make the machine near to swapping once the backend holds more cells than this."""

    def headroom(swap):
        return hardware.memory_reserve() + num_cells - rig.backend.num_used_cells

    monkeypatch.setattr(hardware, "memory_headroom", headroom)


@for_each_cache_kind
def test_a_request_takes_the_memory_of_the_oldest_idle_prefix(kind):
    rig = rig_with_ram(350, kind)
    ask_in_chats(rig, "abcd")
    assert (cached_chats(rig), rig.failures) == ({"b", "c", "d"}, {})


@for_each_cache_kind
@pytest.mark.parametrize("is_first", [False, True])
def test_a_request_that_is_too_large_fails_alone_and_leaves_nothing_behind(kind, is_first):
    alone = rig_with_ram(4096, kind)
    expected = alone.reply(alone.ask(random_tokens(1, 50), 100))
    rig = rig_with_ram(300, kind)
    prompts = [random_tokens(1, 50), random_tokens(0, 400)]
    jobs = [rig.submit(prompt, 100) for prompt in (prompts[::-1] if is_first else prompts)]
    small, large = jobs[::-1] if is_first else jobs
    rig.drain()
    assert list(rig.failures) == [large]
    assert "run out of memory" in rig.failures[large].cause
    assert rig.reply(small) == expected
    assert rig.backend.num_used_cells < 150


@for_each_cache_kind
def test_requests_that_fit_only_one_at_a_time_take_turns(kind):
    rig = rig_with_ram(200, kind)
    jobs = [rig.submit(random_tokens(seed, 60), 100) for seed in range(3)]
    rig.drain()
    assert rig.finished == jobs


def test_an_image_needs_memory_for_all_its_cells():
    rig = rig_with_ram(100)
    chunk = image_chunk(num_positions=20, num_cells=120)
    job = rig.ask([1, *[chunk.token] * 20, 2], images={1: chunk})
    assert "run out of memory" in rig.failures[job].cause
    assert rig.backend.num_used_cells == 0


@for_each_cache_kind
def test_a_prefill_only_job_stops_quietly_and_takes_no_other_chats_memory(kind):
    rig = rig_with_ram(300, kind)
    ask_in_chats(rig, "ab")
    ahead = rig.ask(random_tokens(0, 600), prefill_only=True, chat_id="typing")
    assert (rig.finished[-1], rig.failures) == (ahead, {})
    assert cached_chats(rig) == {"a", "b", "typing"}
    # What it did compute gives way to a request.
    assert rig.ask(random_tokens(1, 280)) in rig.finished


def test_a_prefill_only_job_stops_before_the_machine_would_swap(monkeypatch):
    rig = rig_with_ram(4096)
    be_short_beyond(rig, 100, monkeypatch)
    rig.ask(random_tokens(0, 600), prefill_only=True)
    assert 100 < rig.backend.num_used_cells <= 100 + rig.backend.max_batch_tokens


@pytest.mark.parametrize(("num_cells", "kept"), [(400, "abcd"), (250, "cd"), (0, "d")])
def test_idle_prefixes_yield_to_other_programs_but_for_the_newest(num_cells, kept, monkeypatch):
    rig = rig_with_ram(4096)
    ask_in_chats(rig, "abcd")
    be_short_beyond(rig, num_cells, monkeypatch)
    rig.scheduler.memory.trim()
    assert cached_chats(rig) == set(kept)


def test_a_gpus_slots_are_not_dropped_for_ram_but_snapshots_are(monkeypatch):
    rig = rig_with_ram(4096, num_slots=2)
    rig.backend.cache_in_ram = False
    ask_in_chats(rig, "abcd")
    be_short_beyond(rig, 0, monkeypatch)
    rig.scheduler.memory.trim()
    assert cached_chats(rig) == {"b", "c", "d"}


def test_a_long_idle_prefix_leaves_ram_only_if_the_disk_has_it(home, monkeypatch):
    rig = rig_with_ram(4096, disk_tier=DiskTier("key", None))
    ask_in_chats(rig, ["saved"], 600)
    ask_in_chats(rig, ["short"])
    rig.ask(random_tokens(0, 600), chat_id="private", disk_cache=False)
    rig.cache.close()
    rig.scheduler.memory.trim()
    assert cached_chats(rig) == {"saved", "short", "private"}
    assert not rig.scheduler.memory.trim()

    monkeypatch.setattr(memory, "MAX_IDLE_ON_DISK_S", -1)
    assert rig.scheduler.memory.trim()
    assert cached_chats(rig) == {"short", "private"}
    assert rig.cached[rig.ask(random_tokens("saved", 600))] == 599
