"""The response store: isolation between callers, size accounting and eviction."""

import random

from fireside.runtime.server.http.response_store import OVERHEAD_BYTES, ResponseStore


def add(store, caller, id, inputs):
    store.add(caller, id, b"{}", inputs, {f"msg_{id}": id.encode()})


def test_a_chat_that_is_sent_whole_each_turn_costs_only_what_is_new():
    store, history = ResponseStore(), []
    for turn in range(300):
        history.append(b"%1000d" % turn)
        add(store, "ann", str(turn), [bytes(bytearray(item)) for item in history])
        history.append(b"%d" % turn)
    assert store.conversation("ann", "299") == history
    assert store.size_bytes < 300 * (1010 + 3 * OVERHEAD_BYTES)


def test_eviction_is_lru_and_a_chain_outlives_its_first_response():
    store = ResponseStore(max_bytes=350_000)
    add(store, "ann", "start", [b"a" * 100_000])
    add(store, "ann", "next", [*store.conversation("ann", "start"), b"more"])
    add(store, "ann", "idle", [b"b" * 100_000])
    add(store, "ann", "referred", [b"c" * 100_000])
    assert store.item("ann", "msg_referred") and store.body("ann", "next")
    add(store, "ann", "last", [b"d" * 100_000])
    kept = [id for id in ["start", "next", "idle", "referred", "last"] if store.body("ann", id)]
    assert kept == ["next", "referred", "last"]
    assert store.conversation("ann", "next") == [b"a" * 100_000, b"start", b"more", b"next"]


def test_a_flood_evicts_only_its_senders_responses():
    store = ResponseStore(max_bytes=100_000)
    add(store, "ann", "mine", [b"Hi"])
    for number in range(100):
        add(store, "bob", str(number), [b"%10000d" % number])
    assert store.body("ann", "mine") and store.body("bob", "99")
    assert not store.body("bob", "0")


def test_random_operations_never_corrupt_a_response_or_leak_bytes():
    rng, store, made = random.Random(1), ResponseStore(max_bytes=40_000), {}
    for number in range(2000):
        caller, old = rng.choice("ab"), str(number - rng.randint(1, 30))
        history = store.conversation(caller, old)
        assert history in ([], made.get((caller, old)))
        assert store.item(caller, f"msg_{old}") == (old.encode() if history else None)
        if rng.random() < 0.2:
            assert store.remove(caller, old) == bool(history)
        inputs = [*history, rng.choice([b"Hi", b"x" * 3000])]
        add(store, caller, str(number), inputs)
        made[caller, str(number)] = [*inputs, b"%d" % number]
        assert store.size_bytes <= 40_000
    for caller, id in list(made)[:-1]:
        store.remove(caller, id)
    alone = ResponseStore()
    add(alone, caller, str(number), inputs)
    assert store.size_bytes == alone.size_bytes
