"""The self-test of real bindings, and what their report suggests."""

import io
import zipfile

import pytest

from fireside.runtime.core import bindings, gpu_driver, hardware
from fireside.runtime.core.errors import EngineError
from fireside.runtime.install import probe
from fireside.runtime.kernels.build import KernelStatus
from fireside.runtime.placement.sizes import Device
from tests.support.indexes import real_wheel

ILLEGAL = "__import__('signal').raise_signal(4)"
FAULTS = {
    ILLEGAL: "built for another processor",
    f"llama_decode = lambda *_: {ILLEGAL}": "built for another processor",
    "llama_decode = lambda *_: -3": "a step failed on the CPU",
    "import os; os.write(2, b'CUDA error: no kernel image\\n'); os.abort()": "no kernel image",
    "import ctypes; ctypes.CDLL('libcudart.so.0')": "cannot load its library: libcudart.so.0",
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
    monkeypatch.setattr(hardware, "processor_features", processor.split)
    features = " | ".join(f"{name} = 1" for name in build.split())
    devices = [Device("GPU0", "", "discrete", 1, 1)] * gpus
    report = probe.BindingsReport(devices, False, features, KernelStatus(kernels))
    assert report.missing_cpu_features() == gain


def test_before_setup_vram_is_read_from_the_driver(machine, monkeypatch):
    monkeypatch.setattr(gpu_driver, "gpu_backend", lambda: "cuda")
    machine.add_program("nvidia-smi", "echo 8192; echo [N/A]; echo 1024")
    assert probe.gpu_memory() == 9 * 2**30
