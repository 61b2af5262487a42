"""What the prefix cache keeps and evicts, on a fake backend."""

from array import array

import pytest

from fireside.runtime.engine.cache import prefix
from fireside.runtime.engine.cache.prefix import CacheQuery
from fireside.runtime.engine.cache.prefix_cache import MAX_CHECKPOINTS
from fireside.runtime.engine.scheduling import checkpoints
from fireside.runtime.llama.backend import Feed
from tests.support.fake_backend import CACHE_KINDS, FakeBackend, Rig, random_tokens

for_each_cache_kind = pytest.mark.parametrize("kind", CACHE_KINDS)


@for_each_cache_kind
@pytest.mark.parametrize("slots", [1, 4])
def test_side_requests_do_not_evict_a_long_conversation(kind, slots):
    rig = Rig(FakeBackend(num_slots=slots, kind=kind))
    chat = random_tokens(0, 1000)
    rig.ask(chat)
    for side in range(1, 12):
        rig.ask(random_tokens(side, 20))
    # The next turn renders the end of the last prompt differently.
    assert (
        rig.cached[rig.ask(chat[:-4] + random_tokens(99, 30))]
        >= 1000 - checkpoints.END_MARGIN_TOKENS
    )


def test_saved_states_stay_within_their_limit():
    rig = Rig(FakeBackend(num_slots=1), max_ram_bytes=10_000)
    for seed in range(12):
        rig.ask(random_tokens(seed, 400))
    assert 0 < sum(snapshot.num_bytes for snapshot in rig.cache.snapshots) <= 10_000
    assert rig.cached[rig.ask(random_tokens(10, 400))] == 399
    assert rig.cached[rig.ask(random_tokens(0, 400))] < 10


def test_a_long_conversation_that_is_never_continued_is_eventually_evicted():
    rig = Rig(FakeBackend(num_slots=2), max_ram_bytes=0)
    rig.ask(random_tokens(0, 1000))
    for side in range(1, 80):
        rig.ask(random_tokens(side, 20))
    assert max(len(slot.tokens) for slot in rig.cache.slots) < 100


def fill_slot(rig, seed, lengths):
    """Fill a slot, with a checkpoint at each of these lengths."""
    tokens = random_tokens(seed, lengths[-1])
    slot = rig.cache.acquire(CacheQuery(array("q", tokens)))
    for length in lengths:
        more = tokens[len(slot.tokens) : length]
        rig.backend.decode([Feed(slot.id, len(slot.tokens), more, 0)])
        rig.cache.extend(slot, more)
        rig.cache.checkpoint(slot)
    rig.cache.release(slot)
    return slot


def test_a_slot_keeps_the_few_checkpoints_that_save_most():
    spread = [100 * (n + 1) for n in range(MAX_CHECKPOINTS)]
    slot = fill_slot(Rig(FakeBackend(kind="recurrent")), 0, sorted([*spread, 2, 4]))
    assert list(slot.checkpoints) == spread


def test_checkpoints_count_towards_the_ram_limit_and_the_oldest_go_first():
    rig = Rig(FakeBackend(kind="recurrent"))
    [size] = map(len, fill_slot(rig, 0, [300]).checkpoints.values())
    rig = Rig(FakeBackend(kind="recurrent"), max_ram_bytes=2 * size)
    slots = [fill_slot(rig, seed, [300]) for seed in range(4)]
    assert [len(slot.checkpoints) for slot in slots] == [0, 0, 1, 1]


def test_admission_to_a_full_cache_compares_each_slot_only_a_few_times(monkeypatch):
    rig = Rig(FakeBackend(num_slots=256, num_cells=10**5))
    for seed in range(256):
        rig.submit(random_tokens(seed, 70), 1)
    rig.drain()
    compared, compare = [], prefix.common_prefix_length
    monkeypatch.setattr(
        prefix, "common_prefix_length", lambda *pair: compared.append(1) or compare(*pair)
    )
    rig.ask(random_tokens(999, 70), 1)
    assert 256 <= len(compared) < 10 * 256


def test_a_short_prefix_is_saved_even_if_a_long_snapshot_starts_with_it():
    rig = Rig(FakeBackend(num_slots=1))
    chat = random_tokens(0, 1200)
    rig.ask(chat)
    for tokens in random_tokens(1, 20), chat[:100] + random_tokens(2, 10), random_tokens(3, 20):
        rig.ask(tokens)
    assert rig.cached[rig.ask(chat[:100] + random_tokens(4, 10))] >= 100


@pytest.mark.parametrize("on_workers", [False, True])
@pytest.mark.parametrize("concurrent", [False, True])
def test_replies_whose_cells_are_interleaved_are_not_copied_from_workers(on_workers, concurrent):
    rig = Rig(FakeBackend(num_slots=2), ngrams=False, on_workers=on_workers)
    for seed in range(2):
        (rig.submit if concurrent else rig.ask)(random_tokens(seed, 40), 100)
    rig.drain()
    rig.ask(random_tokens(2, 40))
    assert len(rig.cache.snapshots) == (0 if on_workers and concurrent else 1)
