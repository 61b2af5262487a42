"""Compiles the bindings' wheel for this machine, once for each set of flags."""

import hashlib
import os
import platform
import re
import shlex
from collections.abc import Callable
from pathlib import Path

from fireside.runtime.core import bindings, gpu_driver, hardware, system
from fireside.runtime.core.errors import EngineError
from fireside.runtime.install import toolchains
from fireside.runtime.install.context import BuildContext

# The RAM to allow for each parallel compiler job.
BYTES_PER_JOB = 1_500_000_000
QUICK_CMAKE = Path(__file__).with_name("quick.cmake")


def build_name(backend: str) -> str:
    """Name a build by its flags and by the CPU, C library and GPUs that it depends on."""
    key = [bindings.REQUIREMENT, _cmake_flags(backend), _cpu_identity(), platform.libc_ver()]
    key += _gpu_identity(backend)
    return f"{backend}-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}"


def cached_wheel(backend: str) -> Path | None:
    return next((bindings.install_root() / build_name(backend)).glob("*.whl"), None)


def is_preferred(backend: str) -> bool:
    """Whether to compile by default: the wheel is cached, or the user has set CMAKE_ARGS."""
    return bool(os.environ.get("CMAKE_ARGS", "").strip() or cached_wheel(backend))


def build_wheel(context: BuildContext, backend: str) -> Path:
    if found := cached_wheel(backend):
        return found
    toolchains.check(backend)
    context.notify(f"compiling the {backend} engine, once; this takes some minutes")
    context.progress("Fetching the engine's source")
    wheels, folder = context.scratch / f"{backend}-wheel", context.root / build_name(backend)
    # pip's own cache knows nothing of flags, and would return a build with other flags.
    options = ["--verbose", "--no-cache-dir"]
    jobs = max(1, min(hardware.num_cores(), hardware.free_memory() // BYTES_PER_JOB))
    context.pip(
        *["wheel", *options, "--wheel-dir", str(wheels), *pinned_source(context.scratch)],
        on_line=_ninja_progress(context),
        # The user's own flags come last, and so may replace ours.
        CMAKE_ARGS=shlex.join([f"-DCMAKE_PROJECT_INCLUDE={QUICK_CMAKE}", *_cmake_flags(backend)]),
        CMAKE_GENERATOR="Ninja",
        CMAKE_BUILD_PARALLEL_LEVEL=os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(jobs),
        NINJA_STATUS="[%f/%t] ",
    )
    return next(wheels.rename(folder).glob("*.whl"))


def pinned_source(folder: Path) -> list[str]:
    """Return pip's arguments for the sdist. It takes a hash only from a file, put in `folder`."""
    requirements = folder / "requirements.txt"
    line = f"{bindings.REQUIREMENT} --hash=sha256:{bindings.SDIST_SHA256}\n"
    requirements.write_text(line, encoding="utf-8")
    return ["--no-deps", "--no-binary", bindings.PACKAGE, "--requirement", str(requirements)]


def _ninja_progress(context: BuildContext) -> Callable[[str], None]:
    """Report Ninja's `[done/total]` lines, except the much smaller counts of nested builds."""
    max_total = 0

    def on_line(line: str) -> None:
        nonlocal max_total
        if step := re.match(r"\s*\[(\d+)/(\d+)\] ", line):
            done, total = int(step[1]), int(step[2])
            max_total = max(max_total, total)
            if 2 * total > max_total:
                context.progress("Compiling the engine", done, total)

    return on_line


def _cmake_flags(backend: str) -> list[str]:
    flags = ["-DGGML_RPC=ON", "-DGGML_NATIVE=ON", *toolchains.BACKENDS[backend].flags]
    try:
        return flags + shlex.split(os.environ.get("CMAKE_ARGS", ""))
    except ValueError as error:
        raise EngineError(f"CMAKE_ARGS cannot be read: {error}", "mend it, or unset it") from None


def _gpu_identity(backend: str) -> list[str]:
    """Identify the GPUs and the toolkit, since a CUDA or ROCm build works with no others."""
    if backend == "cuda":
        gpus = "\n".join("{}.{}".format(*gpu.capability) for gpu in gpu_driver.nvidia().gpus)
    elif backend == "rocm":
        gpus = toolchains.tool_output("rocm_agent_enumerator")
    else:
        return []
    return [gpus, toolchains.tool_output(toolchains.BACKENDS[backend].compiler, "--version")]


def _cpu_identity() -> str:
    if system.IS_MACOS:
        return hardware.program_output("/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string")
    return hardware.processor_line() or platform.machine()
