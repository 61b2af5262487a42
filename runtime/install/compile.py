"""Compile the engine's wheel for this machine, once for each set of flags."""

import hashlib
import os
import platform
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from fireside.runtime.core import bindings, hardware
from fireside.runtime.core.errors import EngineError
from fireside.runtime.install import toolchains
from fireside.runtime.install.site import Site

# The memory to allow each compiler that runs at once.
JOB_MEMORY = 1_500_000_000
QUICK = Path(__file__).with_name("quick.cmake")


def name(backend: str) -> str:
    """A name that changes with the flags, and with whatever the build would not run without."""
    key = [bindings.REQUIREMENT, _flags(backend), _processor(), platform.libc_ver()]
    key += _gpu_traits(backend)
    return f"{backend}-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}"


def cached(backend: str) -> Path | None:
    return next((bindings.store() / name(backend)).glob("*.whl"), None)


def is_preferred(backend: str) -> bool:
    """Whether compiling comes first unasked: it is done already, or the user has given it flags."""
    return bool(os.environ.get("CMAKE_ARGS", "").strip() or cached(backend))


def wheel(site: Site, backend: str) -> Path:
    if found := cached(backend):
        return found
    if missing := toolchains.missing(backend):
        raise EngineError(f"it needs {missing}", "install that")
    site.notify(f"compiling the {backend} engine, once; this takes some minutes")
    site.progress("Fetching the engine's source")
    wheels, folder = site.scratch / f"{backend}-wheel", site.store / name(backend)
    # pip's own cache knows nothing of flags, and would hand back another build.
    options = ["--verbose", "--no-deps", "--no-cache-dir", "--no-binary", bindings.PACKAGE]
    jobs = max(1, min(hardware.cores(), hardware.free_memory() // JOB_MEMORY))
    site.pip(
        *["wheel", *options, "--wheel-dir", str(wheels), bindings.REQUIREMENT],
        watch=_counter(site),
        # The user's own flags come last, and so may replace ours.
        CMAKE_ARGS=shlex.join([f"-DCMAKE_PROJECT_INCLUDE={QUICK}", *_flags(backend)]),
        CMAKE_GENERATOR="Ninja",
        CMAKE_BUILD_PARALLEL_LEVEL=os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(jobs),
        NINJA_STATUS="[%f/%t] ",
    )
    return next(wheels.rename(folder).glob("*.whl"))


def _counter(site: Site) -> Callable[[str], None]:
    """Report Ninja's count of steps. A build within the build has a far smaller one of its own."""
    largest = 0

    def watch(line: str) -> None:
        nonlocal largest
        if step := re.match(r"\s*\[(\d+)/(\d+)\] ", line):
            done, total = int(step[1]), int(step[2])
            largest = max(largest, total)
            if 2 * total > largest:
                site.progress("Compiling the engine", done, total)

    return watch


def _flags(backend: str) -> list[str]:
    flags = ["-DGGML_RPC=ON", "-DGGML_NATIVE=ON", *toolchains.BACKENDS[backend].flags]
    try:
        return flags + shlex.split(os.environ.get("CMAKE_ARGS", ""))
    except ValueError as error:
        raise EngineError(f"CMAKE_ARGS cannot be read: {error}", "mend it, or unset it") from None


def _gpu_traits(backend: str) -> list[str]:
    """A CUDA or ROCm build has kernels only for the GPUs at hand, and needs its own toolkit."""
    if backend == "cuda":
        gpus = "\n".join(hardware.nvidia_gpus("compute_cap"))
    elif backend == "rocm":
        gpus = toolchains.output("rocm_agent_enumerator")
    else:
        return []
    return [gpus, toolchains.output(toolchains.BACKENDS[backend].compiler, "--version")]


def _processor() -> str:
    if sys.platform == "darwin":
        return toolchains.output("/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string")
    return hardware.processor_line() or platform.machine()
