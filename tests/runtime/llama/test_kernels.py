"""Our kernels inside the engine: when they are used, and that whole models agree with ggml's."""

import subprocess
import sys

import numpy as np
import psutil
import pytest
from gguf import GGMLQuantizationType as Quant
from gguf import GGUFWriter
from msgspec import structs

from bench import shapes
from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.engine.fitting import fit
from fireside.runtime.ipc.messages import Load
from fireside.runtime.ipc.plan import Plan
from fireside.runtime.kernels import build
from fireside.runtime.llama import kernels
from fireside.runtime.llama.backend import Feed
from fireside.runtime.llama.context import Context
from fireside.runtime.llama.library import capture_log
from fireside.runtime.llama.model import Model
from fireside.runtime.store.header import read_header
from tests.conftest import fireside
from tests.support.models import install, real_model
from tests.support.scripted import scripted_model

pytestmark = pytest.mark.skipif(
    not build.supported_instruction_sets(), reason="the kernels are for x86-64 Linux"
)

PLAN = Plan(ctx=256, kv_cells=256, num_slots=2, threads=1)
TOKENS = list(range(300, 324))
# Loads a model after `fault` has run, and prints its notices and its buffers.
FAULTY = """
import pathlib, sys
from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.kernels import build
from fireside.runtime.llama import library, model
from fireside.runtime.engine.fitting import fit
from fireside.runtime.ipc.messages import Load
path, copy = map(pathlib.Path, sys.argv[1:])
built = build.ensure_built()
{fault}
plan, notices = fit(Load("m", str(path), LoadOptions(device="cpu", ctx=256)))
with library.capture_log() as log:
    model.Model(path, plan)
print(notices, [line for line in log if "model buffer size" in line])
"""
USE_COPY = "; build.ensure_built = lambda: built._replace(path=copy)"
FAULTS = {
    # One of the levels of the IQ4 quants.
    "disagree with them on IQ4": "copy.write_bytes(built.path.read_bytes().replace("
    "bytes([129, 141, 153, 166]), bytes([129, 181, 153, 166])))" + USE_COPY,
    "cannot be loaded": "copy.write_text('')" + USE_COPY,
    "version 0.1 of the engine": "build.BINDINGS_VERSION = '0.1'",
    "version 0.2 of the engine": "build.ensure_built = lambda: built; build.GGML_VERSION = '0.2'",
}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return shapes.hybrid(4, 1003).write(tmp_path_factory.mktemp("kernels") / "hybrid.gguf")


def logits(path, plan, adapter=None):
    """For a prompt and then a step of two streams; and whether any weight was packed."""
    with capture_log() as log:
        model = Model(path, plan)
    context = Context(model, plan, {"a": model.load_adapter(str(adapter))} if adapter else {})
    context.use_adapter("a" if adapter else "")
    steps = [[Feed(0, 0, TOKENS, 24)], [Feed(0, 24, [400], 1), Feed(1, 0, [401], 1)]]
    rows = np.concatenate([context.decode(feeds).copy() for feeds in steps])
    context.close()
    model.close()
    return rows, "CPU_FIRESIDE model buffer" in "".join(log)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def experts_shape(count=40, width=512):
    dense = shapes.tiny(1003, width)
    tensors = {name: t for name, t in dense.tensors.items() if "ffn" not in name or "norm" in name}
    tensors["blk.0.ffn_gate_inp.weight"] = ((count, width), Quant.F32)
    for name, quant in {"gate": Quant.Q4_K, "up": Quant.Q4_K, "down": Quant.Q6_K}.items():
        tensors[f"blk.0.ffn_{name}_exps.weight"] = ((count, width, width), quant)
    metadata = dense.metadata | {"expert_count": count, "expert_used_count": 8}
    return shapes.ModelShape("llama", metadata, tensors)


@pytest.mark.parametrize("kind", ["trained", "experts", "hybrid"])
def test_packed_weights_give_the_same_logits_as_paged_unpacked_ones(kind, hybrid, tmp_path):
    if kind == "experts":
        path = experts_shape().write(tmp_path / "experts.gguf")
    else:
        path = hybrid if kind == "hybrid" else real_model("smollm2:135m")
    ours, packed = logits(path, PLAN)
    plain, packed_though_paged = logits(path, structs.replace(PLAN, paged=True))
    assert packed and not packed_though_paged
    assert relative_error(ours, plain) < 0.05


def test_an_adapter_applies_to_packed_weights(hybrid, tmp_path):
    rng, writer = np.random.default_rng(0), GGUFWriter(tmp_path / "a.gguf", "qwen35")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4.0)
    for part, shape in {"a": (4, 3584), "b": (1024, 4)}.items():
        values = rng.normal(0, 0.1, shape).astype(np.float32)
        writer.add_tensor(f"blk.1.ffn_down.weight.lora_{part}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    adapted, _ = logits(hybrid, PLAN, tmp_path / "a.gguf")
    plain, _ = logits(hybrid, structs.replace(PLAN, paged=True), tmp_path / "a.gguf")
    assert (
        relative_error(adapted, plain)
        < 0.05
        < 0.2
        < relative_error(adapted, logits(hybrid, PLAN)[0])
    )


def test_packed_weights_take_the_place_of_their_file_in_memory(hybrid):
    model = Model(hybrid, PLAN)
    [mapped] = (area.rss for area in psutil.Process().memory_maps() if area.path == str(hybrid))
    model.close()
    assert mapped < 0.3 * hybrid.stat().st_size


def test_the_fit_counts_the_packed_copy_of_a_tied_output(hybrid, monkeypatch):
    def memory():
        options = LoadOptions(device="cpu", ctx=256, parallel=1)
        return fit(Load("m", str(hybrid), options))[0].shares[0].memory

    packed = memory()
    monkeypatch.setattr(kernels, "plug_in", lambda: build.KernelStatus("", "off"))
    assert packed - memory() == read_header(hybrid).tensor_bytes["token_embd.weight"]


@pytest.mark.parametrize(("warning", "fault"), FAULTS.items(), ids=FAULTS)
def test_faulty_or_mismatched_kernels_fall_back_to_ggmls(home, hybrid, tmp_path, warning, fault):
    command = [sys.executable, "-c", FAULTY.format(fault=fault), hybrid, tmp_path / "copy.so"]
    printed = subprocess.check_output(command, text=True)
    assert warning in printed and "warning=True" in printed
    assert "model buffer size" in printed and "CPU_FIRESIDE" not in printed


def test_doctor_says_which_kernels_run_and_why(home, monkeypatch):
    assert "kernels   fireside's CPU kernels run, for avx" in fireside("doctor").stdout
    monkeypatch.setenv("FIRESIDE_KERNELS", "off")
    report = fireside("doctor")
    assert report.returncode == 0 and "ggml's CPU kernels run: FIRESIDE_KERNELS" in report.stdout


def test_a_wrong_setting_is_a_warning_and_a_problem_to_doctor(home, tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESIDE_KERNELS", "fast")
    reply = fireside("chat", install(scripted_model(tmp_path / "m.gguf", "Hello"), "t/m"), "hi")
    assert reply.stdout.strip() == "Hello" and "FIRESIDE_KERNELS is 'fast'" in reply.stderr
    report = fireside("doctor")
    assert report.returncode == 1 and "one of: off, avx" in report.stdout
