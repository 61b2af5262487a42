"""Prefill-only jobs: what they cache, and that no request loses by them."""

import random
from array import array

import pytest

from fireside.runtime.engine.cache import disk
from fireside.runtime.engine.cache.disk_tier import DiskTier
from fireside.runtime.engine.cache.prefix import CacheQuery, Scope
from fireside.runtime.engine.scheduling import step_times
from fireside.runtime.llama.model import Model
from tests.support.checked import LogitCheckRig
from tests.support.fake_backend import CACHE_KINDS, FakeBackend, Rig, image_chunk, random_tokens
from tests.support.placements import plan, with_placements
from tests.support.random_models import random_model

for_each_cache_kind = pytest.mark.parametrize("kind", CACHE_KINDS)
DOCUMENT = random_tokens(0, 600)
# A job's last token is never computed. This one is in no question.
PREFIX = [*DOCUMENT, 0]
QUESTION = random_tokens(1, 10)
AHEAD = {"prefill_only": True, "chat_id": "typing"}


@pytest.fixture(autouse=True)
def smallest_chunks(monkeypatch):
    """As on a real CPU. The fake backend is so fast that one chunk would hold a whole prompt."""
    monkeypatch.setattr(step_times, "LOW_PRIORITY_STEP_S", 0)
    monkeypatch.setattr(step_times.StepTimes, "record_decode", lambda *_: None)


@for_each_cache_kind
def test_a_question_computes_only_itself_and_so_does_the_next_about_the_same_document(kind):
    rig = Rig(FakeBackend(kind=kind))
    ahead = rig.ask(PREFIX, **AHEAD)
    assert (rig.finished, rig.text[ahead], rig.backend.num_fed_tokens) == ([ahead], b"", 600)
    assert not any(feed.num_outputs for feeds in rig.backend.steps for feed in feeds)
    assert rig.cached[rig.ask(DOCUMENT + QUESTION, 60)] == 600
    assert rig.cached[rig.ask([*DOCUMENT, 0, *QUESTION])] == 600


@for_each_cache_kind
def test_a_prefix_that_is_cached_takes_no_step_and_no_slot(kind):
    rig = Rig(FakeBackend(kind=kind))
    rig.ask(PREFIX, **AHEAD)
    num_steps = len(rig.backend.steps)
    again = rig.ask(PREFIX, **AHEAD)
    assert again in rig.finished and again not in rig.cached
    assert len(rig.backend.steps) == num_steps


@for_each_cache_kind
@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_question_that_comes_halfway_keeps_what_was_done(kind, is_cancelled):
    rig = Rig(FakeBackend(num_slots=1, kind=kind))
    ahead = rig.submit(PREFIX, **AHEAD)
    for _ in range(10):
        rig.step()
    assert rig.backend.num_fed_tokens == 10 * step_times.MIN_CHUNK_TOKENS
    if is_cancelled:
        rig.scheduler.cancel(ahead)
    job = rig.submit(DOCUMENT + QUESTION, 1)
    while job not in rig.finished:
        rig.step()
    assert (rig.cached[job], rig.backend.num_fed_tokens) == (160, 610)


@for_each_cache_kind
def test_another_request_runs_as_if_alone_and_the_prefill_goes_on_after_it(kind):
    rig = Rig(FakeBackend(num_slots=1, kind=kind), ngrams=False)
    ahead = rig.submit(PREFIX, **AHEAD)
    for _ in range(10):
        rig.step()
    activity = rig.scheduler.activity()
    assert (activity.running, activity.kv_held, activity.kv_used) == (0, 0, 160)
    other = rig.submit(random_tokens(2, 20), 5, caller="client")
    for _ in range(5):
        rig.step()
    assert rig.finished == [other]
    rig.drain()
    assert rig.finished == [other, ahead]
    assert rig.backend.num_fed_tokens == 600 + 24


def test_a_cancelled_job_that_waits_never_runs():
    rig = Rig(FakeBackend())
    rig.scheduler.cancel(rig.submit(PREFIX, **AHEAD))
    assert rig.scheduler.idle


@pytest.mark.parametrize("chat_ids", [None, ["typing"], ["another"]])
def test_deleting_a_chat_stops_its_prefills_and_drops_what_they_cached(chat_ids):
    rig = Rig(FakeBackend())
    jobs = [rig.submit(prompt, **AHEAD) for prompt in (PREFIX, random_tokens(2, 100))]
    rig.step()
    rig.scheduler.forget(chat_ids)
    rig.step()
    rig.drain()
    assert sorted(rig.finished) == jobs
    assert rig.cache.num_used_cells() == (699 if chat_ids == ["another"] else 0)


@pytest.mark.parametrize("seed", range(60))
def test_no_other_chat_loses_its_prefix(seed):
    rng = random.Random(seed)
    backend = FakeBackend(
        rng.choice([1, 2, 4]), rng.choice([400, 700, 4000]), kind=CACHE_KINDS[seed % 3]
    )
    rig = Rig(backend, max_ram_bytes=rng.choice([0, 4000, 12_000, 10**9]))
    prompts, history = [], []

    def num_reusable():
        entries = [*rig.cache.slots, *rig.cache.snapshots]
        queries = [CacheQuery(array("q", prompt), Scope(caller)) for prompt, caller in prompts]
        return [
            max(rig.cache._num_reusable(entry, query) for entry in entries) for query in queries
        ]

    for index in range(12):
        prompt = [1 + index, *random_tokens(rng.random(), rng.randrange(70, 300))]
        if rng.random() < 0.5:
            caller = rng.choice(["owner", "client"])
            job = rig.ask(prompt, 1, caller=caller, chat_id=rng.choice(["", "other"]))
            prompts.append((prompt + rig.reply(job), caller))
            continue
        history = [20, *history[1 : rng.randrange(80)], *prompt]
        before = num_reusable()
        rig.ask(history, **AHEAD)
        assert num_reusable() == before
        assert not any(slot.busy for slot in rig.cache.slots)


@pytest.mark.parametrize(("max_ram_bytes", "num_cached"), [(0, 0), (10**9, 600)])
def test_the_only_slot_is_taken_from_another_chat_only_if_ram_can_hold_it(
    max_ram_bytes, num_cached
):
    rig = Rig(FakeBackend(num_slots=1), max_ram_bytes)
    rig.ask(random_tokens(2, 200), caller="client")
    rig.ask(PREFIX, **AHEAD)
    assert rig.cached[rig.ask(DOCUMENT + QUESTION)] == num_cached


def test_the_chats_own_old_prefix_makes_way():
    rig = Rig(FakeBackend(num_slots=2, num_cells=1000), max_ram_bytes=0)
    rig.ask(random_tokens(2, 200), caller="client")
    rig.ask(random_tokens(3, 700), chat_id="typing")
    rig.ask(PREFIX, **AHEAD)
    assert rig.cached[rig.ask(DOCUMENT + QUESTION)] == 600
    assert rig.cached[rig.ask(random_tokens(2, 200), caller="client")] == 199


@pytest.mark.parametrize(("caller", "num_cached"), [("owner", 620), ("client", 600)])
def test_an_image_is_prefilled_unless_another_caller_might_wait_for_it(caller, num_cached):
    rig, chunk = Rig(FakeBackend()), image_chunk()
    rig.ask(random_tokens(2, 5), caller=caller)
    prompt = DOCUMENT + [chunk.token] * chunk.num_positions
    assert rig.ask([*prompt, 0], images={600: chunk}, **AHEAD) in rig.finished
    assert rig.cached[rig.ask(prompt + QUESTION, images={600: chunk})] == num_cached


def test_the_disk_cache_is_read_but_gets_only_what_was_sent(home):
    def restart(rig=None):
        if rig:
            rig.cache.close()
        return Rig(FakeBackend(num_slots=1), disk_tier=DiskTier("model", None))

    def saved_lengths():
        return [len(entry.tokens) for entry in DiskTier("model", None).entries]

    with_attachment = DOCUMENT + random_tokens(2, 700)
    rig = restart()
    rig.ask(DOCUMENT, 1, chat_id="typing")
    rig.ask([*with_attachment, 0], **AHEAD)
    rig.cache.close()
    rig.ask(random_tokens(3, 100))
    rig = restart(rig)
    assert saved_lengths() == [600]

    assert rig.ask(PREFIX, **AHEAD) in rig.finished
    assert rig.backend.num_fed_tokens == 0
    rig.ask([*with_attachment, 0], **AHEAD)
    rig.ask(with_attachment + QUESTION, 1, chat_id="typing")
    rig.cache.close()
    assert saved_lengths() == [1310]
    assert len(disk.files("typing")) == 1


@pytest.mark.parametrize("case", with_placements(["llama", "gemma3", "qwen35"]))
def test_on_llama_cpp_the_logits_are_those_of_a_fresh_prefill(case, tmp_path):
    architecture, place = case
    model = Model(random_model(tmp_path / "model.gguf", architecture), plan(place))
    model.place = place
    rig = LogitCheckRig(model, 2)
    document = [token + 6 for token in DOCUMENT]
    rig.submit([*document, 6], **AHEAD)
    for _ in range(10):
        rig.step()
    rig.ask([200] * 30)
    for question in ([100, 101], [102, 103]):
        job = rig.ask(document + question, 200 if model.window else 10)
        assert rig.cached[job] == 600
        # Attention sums in 16-bit floats, in an order that depends on the batch.
        assert rig.error(job) < 0.03
