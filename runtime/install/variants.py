"""Which of the prebuilt wheels can run on this machine, and what each needs beside it.

The facts are those of the bindings' release workflows, in .github/workflows of their sdist.
"""

import os
from typing import NamedTuple

from fireside.runtime.core import gpu_driver, hardware, system
from fireside.runtime.core.errors import EngineError
from fireside.runtime.core.gpu_driver import Version


class Variant(NamedTuple):
    # Also the name of the index that has its wheel.
    name: str
    # The index of a wheel whose ggml-cpu library suits this processor better than its own.
    cpu_index: str | None = None
    # The version of NVIDIA's `cuda-toolkit` package that supplies its cudart and cuBLAS.
    cuda_toolkit: str | None = None


class CudaWheel(NamedTuple):
    version: Version
    toolkit: str
    min_capability: Version = (6, 0)
    # Without a limit, it has PTX, which the driver compiles for newer GPUs.
    max_capability: Version | None = None
    on_windows: bool = True


# Best first. nvcc 13.2 is reported to miscompile IQ3_S, which the self-test would catch.
CUDA_WHEELS = [
    CudaWheel((13, 0), "13.0.2", min_capability=(7, 5)),
    CudaWheel((12, 5), "12.5.1"),
    CudaWheel((12, 4), "12.4.1"),
    CudaWheel((12, 3), "12.3.2", on_windows=False),
    CudaWheel((12, 2), "12.2.2", on_windows=False),
    CudaWheel((12, 1), "12.1.1", on_windows=False),
    CudaWheel((11, 8), "11.8.0", max_capability=(8, 9)),
    CudaWheel((13, 2), "13.2.1", min_capability=(7, 5)),
]
MIN_CAPABILITY = min(wheel.min_capability for wheel in CUDA_WHEELS)
# Blackwell, and the first CUDA 12 whose cuBLAS supports it.
BLACKWELL, BLACKWELL_TOOLKIT = (10, 0), "12.8.1"
# What to assume of a driver that cannot be asked: its wheel runs on the most GPUs.
UNKNOWN_DRIVER = (12, 5)
ROCM_INDEX, ROCM_MAJOR = "rocm72", 7
ROCM_TARGETS = [
    *["gfx908", "gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1101", "gfx1102"],
    *["gfx1150", "gfx1151", "gfx1200", "gfx1201"],
]


def for_backend(backend: str) -> list[Variant]:
    """List the variants that may run here, best first. Raises if none can, saying why."""
    features = hardware.processor_features()
    # Only an x86 processor whose features are known has the first two.
    if {"sse2", "sse4_2"} & set(features) and "avx2" not in features:
        raise EngineError("it needs a processor with AVX2")
    if backend == "cuda":
        return _cuda_variants()
    if backend == "rocm":
        _check_rocm()
        # Its own ggml-cpu is built without AVX.
        return [Variant(ROCM_INDEX, cpu_index="cpu")]
    if backend == "metal":
        # The bindings turn Metal on in every build for a Mac.
        return [Variant("metal"), Variant("cpu")]
    if backend == "cpu" and system.IS_WINDOWS:
        return [Variant("cpu", _portable_cpu_index())]
    return [Variant(backend)]


def _portable_cpu_index() -> str | None:
    """Name the index with a ggml-cpu to replace one that was built for its builder's processor."""
    if not system.IS_WINDOWS:
        return "cpu"
    # Of the wheels for Windows, only Vulkan's stops at AVX2. The others go no further than AVX-512.
    return None if "avx512f" in hardware.processor_features() else "vulkan"


def _cuda_variants() -> list[Variant]:
    if not gpu_driver.has_cuda():
        raise EngineError("it needs an NVIDIA GPU and its driver")
    driver = gpu_driver.nvidia().cuda_version or UNKNOWN_DRIVER
    capabilities = [gpu.capability for gpu in gpu_driver.nvidia().gpus]
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        # NVML ignores the variable, with which a user hides an old card.
        capabilities = [each for each in capabilities if each >= MIN_CAPABILITY] or capabilities
    if capabilities and min(capabilities) < MIN_CAPABILITY:
        raise EngineError(
            "it needs compute capability {}.{}, and a GPU has {}.{}".format(
                *MIN_CAPABILITY, *min(capabilities)
            )
        )
    wheels = [wheel for wheel in CUDA_WHEELS if _runs(wheel, driver, capabilities)]
    if not wheels:
        raise EngineError(
            "NVIDIA's driver, for CUDA {}.{}, is too old".format(*driver), "update it"
        )
    may_be_blackwell = not capabilities or max(capabilities) >= BLACKWELL
    return [
        Variant(
            "cu{}{}".format(*wheel.version),
            _portable_cpu_index(),
            BLACKWELL_TOOLKIT if may_be_blackwell and wheel.version[0] == 12 else wheel.toolkit,
        )
        # A driver also runs newer wheels of its own major version, with some limits.
        for wheel in sorted(wheels, key=lambda wheel: wheel.version > driver)
    ]


def _runs(wheel: CudaWheel, driver: Version, capabilities: list[Version]) -> bool:
    if wheel.version[0] > driver[0] or (system.IS_WINDOWS and not wheel.on_windows):
        return False
    return all(wheel.min_capability <= gpu <= (wheel.max_capability or gpu) for gpu in capabilities)


def _check_rocm() -> None:
    if system.IS_WINDOWS:
        # The author's HIP wheel suits only some Radeons, and Windows does not tell them apart.
        raise EngineError("on Windows, fireside runs AMD's GPUs through Vulkan")
    if not gpu_driver.has_rocm():
        raise EngineError("it needs an AMD GPU, and ROCm in /opt/rocm")
    if (version := gpu_driver.rocm_version()) and version[0] != ROCM_MAJOR:
        raise EngineError(f"it needs ROCm {ROCM_MAJOR}, and this is {version[0]}.{version[1]}")
    if (target := gpu_driver.amd_target()) and target not in ROCM_TARGETS:
        raise EngineError(f"it has no kernels for the GPU's architecture, {target}")
