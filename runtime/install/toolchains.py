"""llama.cpp's backends, and the compiler and CMake flags that each one needs."""

import os
import re
import shutil
from typing import NamedTuple

from fireside.runtime.core import gpu_driver, hardware, system
from fireside.runtime.core.errors import EngineError, InvalidRequest

# The oldest ROCm that llama.cpp compiles with.
MIN_ROCM = (6, 3)


class Toolchain(NamedTuple):
    flags: list[str]
    compiler: str
    # What to install to get that compiler.
    package: str


BACKENDS = {
    "cuda": Toolchain(["-DGGML_CUDA=ON"], "nvcc", "the CUDA toolkit"),
    "rocm": Toolchain(["-DGGML_HIP=ON"], "hipcc", "the ROCm HIP SDK"),
    "vulkan": Toolchain(["-DGGML_VULKAN=ON"], "glslc", "the Vulkan SDK"),
    "metal": Toolchain(["-DGGML_METAL=ON"], "c++", "Xcode's command line tools"),
    "cpu": Toolchain([], "c++", "a C++ compiler"),
}


def choose_backend(requested: str | None) -> str:
    backend = (
        (requested or os.environ.get("FIRESIDE_BACKEND") or gpu_driver.gpu_backend())
        .strip()
        .lower()
    )
    if backend not in BACKENDS:
        raise InvalidRequest(
            f"there is no back end {backend!r}",
            f"set --backend or FIRESIDE_BACKEND to one of {', '.join(BACKENDS)}",
        )
    return backend


def can_compile() -> bool:
    """Whether fireside compiles on this operating system. Its flags are GCC's and Clang's."""
    return not system.IS_WINDOWS


def check(backend: str) -> None:
    """Raise if compiling `backend` is bound to fail, or to give a build that misses the GPU."""
    if missing := missing_package(backend):
        raise EngineError(f"it needs {missing}", "install that")
    if backend == "cuda":
        _check_nvcc()
    elif backend == "rocm":
        _check_rocm()


def _check_nvcc() -> None:
    supported = re.findall(r"compute_(\d+)", tool_output("nvcc", "--list-gpu-arch"))
    for (major, minor), _ in gpu_driver.nvidia().gpus:
        if supported and f"{major}{minor}" not in supported:
            raise EngineError(
                f"this nvcc does not support the GPU's compute capability, {major}.{minor}",
                "install a CUDA toolkit that does",
            )


def _check_rocm() -> None:
    if (version := gpu_driver.rocm_version()) and version < MIN_ROCM:
        raise EngineError("it needs ROCm {}.{} or newer".format(*MIN_ROCM), "install that")
    # rocBLAS has files of kernels for each architecture that it supports.
    kernels = " ".join(path.name for path in hardware.ROOT.glob("opt/rocm/lib/rocblas/library/*"))
    if kernels and (target := gpu_driver.amd_target()) and target not in kernels:
        raise EngineError(f"this ROCm does not support the GPU's architecture, {target}")


def missing_package(backend: str) -> str | None:
    """Name what must be installed before `backend` can be compiled, if anything."""
    # Every Mac has a c++, which without these tools only offers to install them.
    if system.IS_MACOS and not tool_output("xcode-select", "--print-path"):
        return BACKENDS["metal"].package
    for toolchain in (BACKENDS["cpu"], BACKENDS[backend]):
        if not shutil.which(toolchain.compiler, path=search_path()):
            return toolchain.package
    return None


def search_path() -> str:
    """Return PATH plus the folders of the GPU toolkits, which do not add themselves to it."""
    toolkits = ["/usr/local/cuda/bin", "/opt/cuda/bin", "/opt/rocm/bin"]
    return os.pathsep.join([*os.get_exec_path(), *toolkits])


def tool_output(program: str, *arguments: str) -> str:
    """Run a program of a toolchain and return its stdout, or "" if it is not installed."""
    found = shutil.which(program, path=search_path())
    return hardware.program_output(found, *arguments) if found else ""
