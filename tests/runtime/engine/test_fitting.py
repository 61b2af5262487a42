"""Fitting a model to memory, with llama.cpp's real dry runs."""

import re

import pytest

from fireside.runtime.core import gpu_driver, hardware
from fireside.runtime.core.errors import EngineError, InvalidRequest, OutOfMemory
from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.core.status import DeviceShare
from fireside.runtime.engine import fitting
from fireside.runtime.engine.draft_models import load_head
from fireside.runtime.ipc.messages import Load
from fireside.runtime.llama.context import Context
from fireside.runtime.llama.dry_run import parse_context_cost, weights_of
from fireside.runtime.llama.embedder import Embedder
from fireside.runtime.llama.library import capture_log
from fireside.runtime.llama.model import Model
from fireside.runtime.store.header import Header, read_header
from tests.support.heads import TARGETS, counting_model
from tests.support.models import real_model
from tests.support.random_models import LAYERS, random_model
from tests.support.scripted import scripted_model


def fit(path, options, head=None, **fields):
    return fitting.fit(Load("m", str(path), options, **fields), head)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return scripted_model(tmp_path_factory.mktemp("fit") / "m.gguf", "Hello", context=65536)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr("fireside.runtime.llama.devices.gpus", lambda others: [])
    monkeypatch.setattr(gpu_driver, "gpu_backend", lambda: "cpu")


def test_the_estimate_is_what_a_real_load_takes(model):
    plan, notices = fit(model, LoadOptions(device="CPU"))
    assert (plan.ctx, plan.kv_cells, plan.num_slots, notices) == (32768, 32768, 16, [])
    loaded = Model(model, plan)
    with capture_log() as log:
        Context(loaded, plan).close()
    loaded.close()
    cost = parse_context_cost("".join(log))
    # One layer, with a key and a value of 64 halves for each token.
    assert cost.kv_bytes == 32768 * 2 * 64 * 2
    assert plan.shares[0].memory == pytest.approx(sum(cost) + model.stat().st_size, rel=0.02)


def test_an_embedding_model_is_measured_with_its_whole_input_in_one_batch():
    path = real_model("minilm")
    plan, _ = fit(path, LoadOptions(device="cpu", ctx=256, parallel=1))
    loaded = Model(path, plan)
    with capture_log() as log:
        Embedder(loaded, plan, read_header(path))
    weights = sum(read_header(path).tensor_bytes.values())
    assert plan.shares[0].memory == pytest.approx(
        sum(parse_context_cost("".join(log))) + weights, abs=1e5
    )


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("m.gguf", r"m\.gguf has the architecture 'zebra'.*update fireside"),
        ("sha256-ab", "this model of Ollama's has the architecture 'zebra'.*fireside pull"),
    ],
)
def test_an_unknown_architecture_is_named(model, tmp_path, name, words):
    (tmp_path / name).write_bytes(model.read_bytes().replace(b"llama", b"zebra"))
    with pytest.raises(EngineError, match=words):
        fit(tmp_path / name, LoadOptions())


def test_the_native_log_is_private_since_it_may_name_a_folder(model, tmp_path):
    loaded = Model(model, fit(model, LoadOptions(device="cpu"))[0])
    with pytest.raises(EngineError, match=r"missing\.gguf is no adapter") as failure:
        loaded.load_adapter(str(tmp_path / "missing.gguf"))
    loaded.close()
    assert str(tmp_path) in failure.value.private
    assert str(tmp_path) not in failure.value.cause + failure.value.hint


@pytest.mark.parametrize("architecture", ["gemma3", "qwen35"])
def test_window_and_hybrid_models_give_up_slots_before_context(architecture, tmp_path, monkeypatch):
    random_model(tmp_path / "m.gguf", architecture, context=16384)
    one, _ = fit(tmp_path / "m.gguf", LoadOptions(device="cpu", parallel=1))
    monkeypatch.setattr(hardware, "free_memory", lambda models: one.shares[0].memory + 200_000)
    monkeypatch.setattr(hardware, "total_memory", lambda: 0)
    plan, _ = fit(tmp_path / "m.gguf", LoadOptions(device="cpu"))
    assert plan.ctx == 16384 and plan.num_slots < 16


def test_a_model_is_fitted_beside_the_full_cache_of_another(model, monkeypatch, no_gpu):
    def ctx_beside(unused_bytes):
        other = DeviceShare("CPU", 1, 10**9, unused_bytes)
        return fit(model, LoadOptions(parallel=1), others=(other,))[0].ctx

    needed_bytes = fit(model, LoadOptions(parallel=1))[0].shares[0].memory
    monkeypatch.setattr(hardware, "free_memory", lambda models: needed_bytes + 10**8)
    monkeypatch.setattr(hardware, "total_memory", lambda: 0)
    assert ctx_beside(10**8) == 32768 > ctx_beside(10**8 + 10**6)


def test_a_fitted_cache_can_fill_without_reaching_the_reserve(model, monkeypatch, no_gpu):
    needed_bytes = fit(model, LoadOptions(parallel=1))[0].shares[0].memory
    monkeypatch.setattr(hardware, "memory_headroom", lambda swap: needed_bytes - 1)
    assert fit(model, LoadOptions(parallel=1))[0].shares[0].memory < needed_bytes


def test_tensors_are_sorted_into_layers_experts_and_embeddings():
    tensors = {"token_embd.weight": 50, "output_norm.weight": 1, "blk.0.attn_q.weight": 7}
    tensors |= {"blk.1.ffn_up_exps.weight": 100, "blk.1.ffn_up_shexp.weight": 9}
    header = Header({"general.architecture": "a", "a.block_count": 2}, {}, tensors, 0, [])
    assert weights_of(header) == ([7, 109, 51], [0, 100, 0], 50, 50, False, 1)


def test_a_gpus_log_is_split_into_cache_device_and_host():
    log = """
llama_context:  CUDA_Host  output buffer size =     2.00 MiB
llama_kv_cache_iswa: creating non-SWA KV cache, size = 4096 cells
llama_kv_cache:      CUDA0 KV buffer size =     0.00 MiB
llama_kv_cache: size =   64.00 MiB (  4096 cells,   4 layers, 16/1 seqs), K (f16):   32.00 MiB
llama_memory_recurrent: size =  100.00 MiB (    16 cells,  24 layers, 16 seqs  0 rs_seq)
sched_reserve:      CUDA0 compute buffer size =   300.00 MiB
sched_reserve:  CUDA_Host compute buffer size =    10.00 MiB
"""
    assert parse_context_cost(log) == (164 * 2**20, 300 * 2**20, 12 * 2**20, 0)


def test_a_context_too_large_for_memory_names_one_that_fits(model):
    with pytest.raises(OutOfMemory, match=r"1,073,741,824 tokens.*smaller --ctx: 32,768 fits"):
        fit(model, LoadOptions(ctx=2**30))


def test_short_memory_shortens_the_context_unless_unloading_idle_models_would_help(
    model, monkeypatch
):
    monkeypatch.setattr(hardware, "free_memory", lambda models: 50 * 10**6)
    monkeypatch.setattr(hardware, "total_memory", lambda: 80 * 10**6)
    plan, [notice] = fit(model, LoadOptions(device="cpu"))
    assert 8192 <= plan.ctx < 32768 and f"{plan.ctx:,}" in notice.text
    assert fit(model, LoadOptions(device="cpu"), idle=(DeviceShare("CPU", 1, 1000),))[0] == plan
    with pytest.raises(OutOfMemory):
        fit(model, LoadOptions(device="cpu"), idle=(DeviceShare("CPU", 1, 10**8),))


def test_a_model_larger_than_free_memory_loads_with_a_warning(model, monkeypatch):
    options = LoadOptions(device="cpu", ctx=256, parallel=1)
    need = fit(model, options)[0].shares[0].memory
    monkeypatch.setattr(hardware, "free_memory", lambda models: need - 1)
    plan, [notice] = fit(model, options)
    assert plan.paged and notice.warning and "from disk" in notice.text
    loaded = Model(model, plan)
    Context(loaded, plan).close()
    loaded.close()


def test_gpu_layers_on_a_cpu_build_warn_with_the_command(model, no_gpu):
    plan, [notice] = fit(model, LoadOptions(gpu_layers=99))
    assert plan.gpu_layers == 0 and notice.warning and "fireside setup" in notice.text


def test_a_gpu_that_the_build_cannot_use_is_never_passed_over_silently(model, no_gpu, monkeypatch):
    monkeypatch.setattr(gpu_driver, "gpu_backend", lambda: "cuda")
    _, [notice] = fit(model, LoadOptions())
    assert notice.warning and "fireside setup --backend cuda" in notice.text
    assert fit(model, LoadOptions(device="cpu"))[1] == []


def test_an_unknown_device_lists_the_choices(model, no_gpu):
    with pytest.raises(InvalidRequest, match="no such device: 'cuda7'; the choices are cpu"):
        fit(model, LoadOptions(device="CUDA7"))


@pytest.mark.parametrize("device", ["cpu", pytest.param(None, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", TARGETS)
def test_the_estimate_covers_what_a_head_takes(tmp_path, kind, device):
    path, head = counting_model(tmp_path, kind)
    options = LoadOptions(device=device, ctx=8192, parallel=2)
    (without, _), (plan, _) = fit(path, options), fit(path, options, head)
    rollback = 0
    if TARGETS[kind] == "qwen35":
        rollback = 2 if device == "cpu" else 3
    assert (
        without.use_draft_head,
        without.max_rollback,
        plan.use_draft_head,
        plan.max_rollback,
    ) == (
        False,
        0,
        True,
        rollback,
    )

    def allocated_bytes(plan):
        with capture_log() as log:
            loaded = Model(path, plan)
            context = Context(loaded, plan)
            if plan.use_draft_head:
                load_head(head, loaded, context, plan)
        context.close()
        loaded.close()
        # A mapping spans the whole file, so the weights are counted from the header.
        buffers = re.findall(r"(?:KV|RS|compute|output) buffer size = *([\d.]+) MiB", "".join(log))
        return sum(map(float, buffers)) * 2**20

    tensors = read_header(head).tensor_bytes
    own = [size for name, size in tensors.items() if head != path or f"blk.{LAYERS}." in name]
    real = allocated_bytes(plan) - allocated_bytes(without) + sum(own)
    estimate = sum(s.memory for s in plan.shares) - sum(s.memory for s in without.shares)
    # The rest is for hidden states, which no log shows.
    assert real < estimate < real + 3 * 10**6


def test_a_head_that_cannot_be_loaded_is_left_out_unless_it_was_named(tmp_path):
    path, head = counting_model(tmp_path, "eagle3")
    head.write_bytes(head.read_bytes().replace(b"attn_norm_2", b"attn_norm_3"))
    plan, [notice] = fit(path, LoadOptions(device="cpu"), head)
    assert not plan.use_draft_head and "the draft head is not used" in notice.text
    with pytest.raises(EngineError, match="could not be loaded"):
        fit(path, LoadOptions(device="cpu", draft=str(head)), head)
