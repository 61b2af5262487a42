"""llama.cpp's backends, and the compiler and CMake flags that each one needs."""

import os
import shutil
from typing import NamedTuple

from fireside.runtime.core import gpu_driver, hardware
from fireside.runtime.core.errors import InvalidRequest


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


def missing_package(backend: str) -> str | None:
    """Name what must be installed before `backend` can be compiled, if anything."""
    for toolchain in (BACKENDS["cpu"], BACKENDS[backend]):
        if not shutil.which(toolchain.compiler, path=search_path()):
            return toolchain.package
    return None


def search_path() -> str:
    """Return PATH plus the folders of the GPU toolkits, which do not add themselves to it."""
    toolkits = ["/usr/local/cuda/bin", "/opt/cuda/bin", "/opt/rocm/bin"]
    return os.pathsep.join([*os.get_exec_path(), *toolkits])


def tool_output(program: str, *arguments: str) -> str:
    """Run a program of a GPU toolkit and return its stdout, or "" if it is not installed."""
    found = shutil.which(program, path=search_path())
    return hardware.program_output(found, *arguments) if found else ""
