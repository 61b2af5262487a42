"""On llama.cpp, a cache holds the RAM that it uses, and giving the rest back changes no logit."""

import itertools
import mmap
import random
import re
import shutil
import sys
import threading
import time
from pathlib import Path

import llama_cpp
import numpy as np
import psutil
import pytest

from fireside.runtime.core import hardware
from fireside.runtime.core.errors import OutOfMemory
from fireside.runtime.core.settings import Sampling
from fireside.runtime.engine.draft_models import load_standalone
from fireside.runtime.engine.scheduling.step_times import StepTimes
from fireside.runtime.kernels import build
from fireside.runtime.llama import cache_memory, kernels, lazy_buffers
from fireside.runtime.llama.backend import Feed
from fireside.runtime.llama.context import Context
from fireside.runtime.llama.embedder import Embedder, TokenizedInput
from fireside.runtime.llama.library import capture_log
from fireside.runtime.llama.model import Model
from fireside.runtime.llama.vocabulary import Vocabulary
from fireside.runtime.store.header import read_header
from tests.support.checked import LogitCheckRig
from tests.support.fake_backend import flat_step_costs
from tests.support.heads import TARGETS, counting_model
from tests.support.models import real_model
from tests.support.placements import plan, with_placements
from tests.support.random_models import (
    HEAD,
    HEADS,
    LAYERS,
    describe,
    noise,
    random_model,
    shapes,
    write,
)
from tests.support.sources import engine_source

# A key and a value of 16-bit floats in each layer.
CELL_BYTES = LAYERS * 2 * HEADS * HEAD * 2
counts_pages = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/pagemap")


def random_tokens(seed, length):
    rng = random.Random(seed)
    return [rng.randrange(6, 134) for _ in range(length)]


def load(path, place="cpu", **fields):
    model = Model(path, plan(place, **fields))
    model.place = place
    return model


def prefill(context, slot, num_tokens):
    for position in range(0, num_tokens, 128):
        assert context.reserve_memory([slot], 128)
        context.decode([Feed(slot, position, random_tokens(position, 128), 0)])


def resident_bytes(pointer):
    """What the system says that a context's buffers hold, without the shared page of zeros."""
    num_pages, is_exclusive = 0, np.uint64(1 << 56)
    with Path("/proc/self/pagemap").open("rb", buffering=0) as file:
        for buffer in cache_memory.of(pointer).buffers:
            file.seek(buffer.start // mmap.PAGESIZE * 8)
            entries = np.frombuffer(file.read(buffer.num_bytes // mmap.PAGESIZE * 8), np.uint64)
            num_pages += np.count_nonzero(entries & is_exclusive)
    return num_pages * mmap.PAGESIZE


@pytest.fixture(autouse=True)
def only_this_tests_contexts(monkeypatch):
    monkeypatch.setattr(cache_memory, "_memories", {})
    monkeypatch.setattr(cache_memory, "CHECK_INTERVAL_S", 0)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return load(random_model(tmp_path_factory.mktemp("llama") / "model.gguf", "llama"))


def run_chats(rig, after_step):
    """Run chats that share, edit, extend and evict each other. Returns every row of logits."""
    rng = random.Random(0)
    # Few distinct tokens, so that n-gram drafts are made, and some are accepted.
    fields = {"logit_bias": dict.fromkeys(random_tokens(0, 3), 9)}
    fields["sampling"] = Sampling(temperature=1, top_k=2)
    while len(rig.sequences) < 14 or not rig.scheduler.idle:
        if len(rig.sequences) < 14 and rng.random() < 0.15:
            earlier = [sequence.tokens.tolist() for sequence in rig.sequences]
            # Five chats take turns in fewer slots, and at times one forks from another.
            prefix = earlier[-5] if len(earlier) >= 5 else random_tokens(len(earlier), 100)
            if earlier and rng.random() < 0.3:
                prefix = earlier[-1][: rng.randrange(60, 200)]
            prompt = prefix + random_tokens(rng.random(), rng.choice([3, 80]))
            job = rig.submit(prompt + random_tokens(0, 3) * 3, rng.choice([8, 40]), **fields)
            rig.sequences[job].sampler._random.seed(job)
        rig.step()
        after_step()
    return np.concatenate([rig.rows[job] for job in range(14)])


def assert_releases_change_nothing(make_rig, monkeypatch):
    """Compare llama.cpp's own buffers with lazy ones that are released after every step."""
    monkeypatch.setattr(StepTimes, "costs", flat_step_costs)

    def run(after_step):
        with monkeypatch.context() as patch:
            rig = make_rig()
            # Batches depend on step times, and rounding depends on batches.
            patch.setattr(time, "perf_counter", itertools.count(step=0.001).__next__)
            patch.setattr(cache_memory.CacheMemory, "_can_grow", lambda *_: True)
            restore, restored = rig.backend.restore, []
            rig.backend.restore = lambda *arguments: restored.append(1) or restore(*arguments)
            rows = run_chats(rig, after_step)
        activity = rig.scheduler.activity()
        assert restored and 0 < activity.accepted < activity.drafted
        return rig, rows, (activity.accepted, activity.drafted)

    with monkeypatch.context() as patch:
        patch.setattr(lazy_buffers, "is_supported", lambda: False)
        _, expected_rows, expected_drafts = run(lambda: None)
    rig, rows, drafts = run(cache_memory.release_unused)
    assert rig.backend.cache_in_ram
    assert rig.backend._cache_memory._is_all_lazy == (rig.model.place == "cpu")
    assert drafts == expected_drafts
    np.testing.assert_array_equal(rows, expected_rows)


@pytest.mark.parametrize("placement", with_placements(["llama", "gemma3", "qwen35"], ["partial"]))
@pytest.mark.parametrize("layout", ["f16", "q8_0", "transposed"])
def test_releases_change_no_logit(placement, layout, tmp_path, monkeypatch):
    architecture, place = placement
    default_params = llama_cpp.llama_context_default_params

    def params_without_flash_attention():
        params = default_params()
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        return params

    if layout == "transposed":
        monkeypatch.setattr(
            llama_cpp, "llama_context_default_params", params_without_flash_attention
        )
    model = load(random_model(tmp_path / "model.gguf", architecture), place)
    # A transposed V has a row for each element, which must span pages for any to be released.
    options = {"kv_cells": 8192 if layout == "transposed" else 768}
    options |= {"kv_type": "q8_0"} if layout == "q8_0" else {"max_rollback": 2}
    assert_releases_change_nothing(lambda: LogitCheckRig(model, 3, **options), monkeypatch)


@pytest.mark.parametrize("kind", TARGETS)
def test_releases_change_no_draft_of_a_head(kind, tmp_path, monkeypatch):
    path, head = counting_model(tmp_path, kind, "sometimes")
    model = load(path, use_draft_head=True)
    assert_releases_change_nothing(
        lambda: LogitCheckRig(model, 3, 768, max_rollback=2, head=head, ngrams=False), monkeypatch
    )


def test_releases_change_no_draft_of_a_standalone_model(tmp_path, monkeypatch):
    llama = load(counting_model(tmp_path, "eagle3")[0])

    def make_rig():
        draft = load_standalone(llama.path, "m", Vocabulary(llama.pointer), plan(slots=3))
        return LogitCheckRig(llama, 3, 768, draft_model=draft, ngrams=False)

    assert_releases_change_nothing(make_rig, monkeypatch)


@counts_pages
def test_a_cache_holds_only_the_cells_that_some_slot_needs(llama):
    context = Context(llama, plan(slots=3, kv_cells=4096))

    def num_cells_held():
        num_bytes = resident_bytes(context.pointer)
        assert cache_memory.unused_bytes() == 4096 * CELL_BYTES - num_bytes
        return num_bytes / CELL_BYTES

    assert num_cells_held() == 0
    prefill(context, 0, 1024)
    prefill(context, 1, 512)
    assert num_cells_held() == 1536
    context.resume(0, 2, 256, None)
    context.truncate(0, 0)
    context.release_memory()
    assert num_cells_held() == 768
    context.truncate(1, 0)
    context.truncate(2, 0)
    context.release_memory()
    assert num_cells_held() == 0
    context.close()
    assert cache_memory.unused_bytes() == 0


@counts_pages
def test_an_8_bit_cache_gives_back_one_slots_cells_while_another_is_in_use():
    # Its heads are wide enough for llama.cpp to rotate them, which takes a buffer of its own.
    context = Context(load(real_model("smollm2:135m")), plan(slots=2, kv_cells=512, kv_type="q8_0"))
    prefill(context, 0, 384)
    prefill(context, 1, 128)
    full_bytes = resident_bytes(context.pointer)
    context.truncate(0, 0)
    context.release_memory()
    assert 0.25 <= resident_bytes(context.pointer) / full_bytes < 0.35
    context.close()


@counts_pages
def test_a_hybrid_holds_only_the_states_of_slots_in_use(tmp_path):
    context = Context(
        load(random_model(tmp_path / "m.gguf", "qwen35")), plan(slots=16, max_rollback=2)
    )
    context.decode([Feed(slot, 0, [7, 8, 9], 1) for slot in range(16)])
    all_slots_bytes = resident_bytes(context.pointer)
    for slot in range(1, 16):
        context.truncate(slot, 0)
    context.release_memory()
    # One of the three copies of one slot's state, and some pages that are partly used.
    assert all_slots_bytes / 48 < resident_bytes(context.pointer) < all_slots_bytes / 16


@counts_pages
def test_a_cache_with_buffers_that_are_not_ours_is_released_only_once_it_is_empty(
    tmp_path, monkeypatch
):
    # Leave the recurrent state to ggml, as a GPU's part of a cache is.
    monkeypatch.setattr(lazy_buffers, "FIRST_TENSOR", re.compile(rb"cache_(k)_l\d+"))
    context = Context(load(random_model(tmp_path / "m.gguf", "qwen35")), plan(slots=2))
    prefill(context, 0, 256)
    prefill(context, 1, 256)
    both_bytes, held_bytes = resident_bytes(context.pointer), []
    for slot in range(2):
        context.truncate(slot, 0)
        context.release_memory()
        held_bytes.append(resident_bytes(context.pointer))
    assert both_bytes and held_bytes == [both_bytes, 0]


def test_growth_is_refused_only_after_all_that_is_unused_has_been_released(llama, monkeypatch):
    context = Context(llama, plan(slots=2))
    max_bytes = cache_memory.unused_bytes()

    def headroom(swap):
        return 640 * CELL_BYTES - (max_bytes - cache_memory.unused_bytes())

    monkeypatch.setattr(hardware, "memory_headroom", headroom)
    prefill(context, 0, 512)
    state = context.save(0)
    assert not context.reserve_memory([1], 256) and not context.restore(1, state)
    context.truncate(0, 0)
    assert context.restore(1, state)


def test_an_embedder_checks_for_memory_and_gives_it_back(tmp_path, monkeypatch):
    writer = describe(tmp_path / "m.gguf", "qwen3")
    writer.add_uint32("qwen3.pooling_type", llama_cpp.LLAMA_POOLING_TYPE_LAST)
    write(writer, noise(shapes("qwen3")))
    embedder = Embedder(
        load(tmp_path / "m.gguf"), plan(kv_cells=256), read_header(tmp_path / "m.gguf")
    )
    inputs = [TokenizedInput(random_tokens(0, 100))]
    expected = embedder.embed(inputs, threading.Event())
    assert cache_memory.unused_bytes() == 256 * CELL_BYTES
    with monkeypatch.context() as patch:
        patch.setattr(hardware, "memory_headroom", lambda swap: 99 * CELL_BYTES)
        with pytest.raises(OutOfMemory, match="run out of memory"):
            embedder.embed(inputs, threading.Event())
    np.testing.assert_array_equal(embedder.embed(inputs, threading.Event()), expected)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_nothing_is_released_if_the_live_cells_cannot_be_listed(llama, monkeypatch):
    context = Context(llama, plan())
    prefill(context, 0, 256)
    before = bytes(context.save(0))

    def fail(tensor):
        raise MemoryError

    monkeypatch.setattr(lazy_buffers, "_tensor_data", fail)
    context.release_memory()
    assert bytes(context.save(0)) == before


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (build, "GGML_VERSION", "0.9.0"),
        (build, "BINDINGS_VERSION", "0.3.0"),
        (lazy_buffers, "BUFFER_TABLE", {"new": True, **lazy_buffers.BUFFER_TABLE}),
    ],
)
def test_another_ggml_keeps_its_own_buffers(llama, owner, name, value, monkeypatch):
    monkeypatch.setattr(lazy_buffers, "is_supported", lazy_buffers.is_supported.__wrapped__)
    monkeypatch.setattr(owner, name, value)
    monkeypatch.setattr(lazy_buffers, "_replace", None)
    context = Context(llama, plan())
    prefill(context, 0, 128)
    context.release_memory()
    assert not context.cache_in_ram and cache_memory.unused_bytes() == 0


def test_our_tables_are_those_of_the_pinned_ggml():
    header = (engine_source() / "ggml/src/ggml-backend-impl.h").read_text(encoding="utf-8")
    for struct, table in [
        ("ggml_backend_buffer_type", lazy_buffers.BUFFER_TYPE_TABLE),
        ("ggml_backend_buffer", lazy_buffers.BUFFER_TABLE),
    ]:
        members = re.search(rf"struct {struct}_i {{(.*?)}};", header, re.S)[1]
        assert re.findall(r"\(\*(\w+)\)", members) == list(table)
        assert re.search(rf"struct {struct} {{\s+struct {struct}_i +iface;", header)


@counts_pages
@pytest.mark.parametrize("paged", [False, True])
def test_a_files_pages_are_not_kept_beside_packed_copies_of_them(paged, tmp_path):
    # A copy, since other tests may have the file mapped.
    path = Path(shutil.copy(real_model("smollm2:135m"), tmp_path))
    with capture_log() as log:
        model = load(path, paged=paged)
    (mapping,) = [each for each in psutil.Process().memory_maps() if each.path == str(path)]
    model.close()
    is_packed = bool(re.findall(r"(?<!CPU_Mapped) model buffer size", "".join(log)))
    assert (mapping.rss == 0) == is_packed
    assert is_packed == (not paged) or not kernels.plug_in().instructions
