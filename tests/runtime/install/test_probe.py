"""The self-test of real bindings, and what their report suggests."""

import io
import zipfile

import gguf
import pytest

from fireside.runtime.core import bindings, hardware, system
from fireside.runtime.core.errors import EngineError
from fireside.runtime.install import probe, toolchains
from fireside.runtime.kernels.build import KernelStatus
from fireside.runtime.placement.sizes import Device
from tests.support.indexes import real_wheel

ILLEGAL = (
    "__import__('os')._exit(0xC000001D - 2**32)"
    if system.IS_WINDOWS
    else "__import__('signal').raise_signal(4)"
)
MISSING = "a DLL that it needs was not found" if system.IS_WINDOWS else "libcudart.so.0"
FAULTS = {
    ILLEGAL: "built for another processor",
    f"llama_decode = lambda *_: {ILLEGAL}": "built for another processor",
    "llama_decode = lambda *_: -3": "a step failed on the CPU",
    "import os; os.write(2, b'CUDA error: no kernel image\\n'); os.abort()": "no kernel image",
    "import ctypes; ctypes.CDLL('libcudart.so.0')": f"cannot load its library: {MISSING}",
}


@pytest.mark.parametrize(("injected_code", "cause"), FAULTS.items(), ids=range(len(FAULTS)))
def test_a_failed_self_test_names_its_cause(tmp_path, injected_code, cause):
    zipfile.ZipFile(io.BytesIO(real_wheel.__wrapped__(injected_code))).extractall(tmp_path)
    with pytest.raises(EngineError, match=cause):
        probe.self_test(tmp_path, "cpu")


def test_a_build_without_a_gpu_passes_only_for_the_cpu():
    if probe.probe().gpus:
        pytest.skip("the engine has a GPU")
    probe.self_test(bindings.require(), "cpu")
    with pytest.raises(EngineError, match="finds no GPU"):
        probe.self_test(bindings.require(), "vulkan")


@pytest.mark.gpu
def test_a_gpu_passes_the_self_test():
    probe.self_test(bindings.require(), "vulkan")


@pytest.mark.parametrize(
    ("processor", "build", "kernels", "gpus", "gain"),
    [
        ("avx2", "AVX2", "", 0, []),
        ("avx2 avx512f", "AVX2", "", 0, ["AVX512"]),
        ("avx2 avx512f", "AVX2 AVX512", "", 0, []),
        ("avx2 avx512f", "AVX2", "avx512", 0, []),
        ("avx2 avx512f amx_int8", "AVX2", "avx512-vnni", 0, []),
        ("avx2 amx_int8", "AVX2", "", 0, ["AMX_INT8"]),
        ("avx2 avx512f", "AVX2", "", 1, []),
        ("avx2 avx512f", "SSE3", "", 1, ["AVX2"]),
        ("asimd asimddp", "NEON", "", 0, ["DOTPROD"]),
    ],
)
def test_compiling_is_suggested_only_if_it_adds_useful_instructions(
    monkeypatch, processor, build, kernels, gpus, gain
):
    monkeypatch.setattr(toolchains, "can_compile", lambda: True)
    monkeypatch.setattr(hardware, "processor_features", processor.split)
    features = " | ".join(f"{name} = 1" for name in build.split())
    devices = [Device("GPU0", "", "discrete", 1, 1)] * gpus
    report = probe.BindingsReport(devices, False, features, KernelStatus(kernels))
    assert report.missing_cpu_features() == gain


def test_before_setup_vram_is_read_from_the_driver(machine):
    machine.add_nvidia((8, 9), (8, 6))
    assert probe.gpu_memory() == 16 * 2**30


TRACEBACK = "Traceback (most recent call last):"


@pytest.mark.parametrize(
    ("status", "last_line", "cause"),
    [
        (0xC000001D, "", "illegal instruction"),
        (0xC0000135, "", "cannot find a DLL"),
        (0xC0000409, "ggml.c:9: GGML_ASSERT(x) failed", "(aborted): ggml.c:9: GGML_ASSERT"),
        (0xC0000374, "", "status 0xC0000374"),
        (1, "OSError: [WinError -1073741795] Windows Error 0xc000001d", "illegal instruction"),
        (1, "OSError: exception: access violation reading 0x0", "crashed (access violation"),
        (1, "RuntimeError: Failed to load shared library 'a': Could not find module", "Visual C++"),
    ],
)
def test_a_failure_on_windows_is_named(status, last_line, cause):
    lines = [TRACEBACK, last_line] if status == 1 else last_line.splitlines()
    assert cause in probe.describe_exit(status, lines)


@pytest.mark.parametrize("matrix", ["blk.0.ffn_gate", "blk.0.ffn_up", "blk.1.ffn_up"])
def test_wrong_f16_or_iq3_s_products_would_fail_the_self_test(tmp_path, matrix):
    from fireside.runtime.llama import self_test

    self_test.write_model(path := tmp_path / "tiny.gguf")
    expected = self_test.compute_logits(path)
    assert self_test.agree(self_test.compute_logits(path), expected)
    tensors = gguf.GGUFReader(path, "r+").tensors
    [tensor] = [each for each in tensors if each.name == f"{matrix}.weight"]
    assert tensor.tensor_type.name in ("F16", "IQ3_S")
    tensor.data[:] = tensor.data[::-1].copy()
    assert not self_test.agree(self_test.compute_logits(path), expected)
