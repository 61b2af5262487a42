"""Fetches a prebuilt variant of the bindings, with the libraries that its wheel leaves out."""

import re
import shutil
from pathlib import Path

from packaging.tags import sys_tags

from fireside.runtime.core import bindings, system
from fireside.runtime.core.errors import EngineError
from fireside.runtime.core.units import size
from fireside.runtime.install import index
from fireside.runtime.install.context import BuildContext, WouldRecur
from fireside.runtime.install.unpack import unpack
from fireside.runtime.install.variants import Variant

# Microsoft's C++ and OpenMP runtimes. Their DLLs suit any Python, so one wheel serves for all.
MSVC_RUNTIME = ["msvc-runtime==14.51.36231", "--python-version", "3.12"]
# NVIDIA's libraries take 0.4 to 0.6 GB as wheels, and half as much again when unpacked.
CUDA_DOWNLOAD_BYTES, CUDA_DISK_BYTES = 500 * 10**6, 1500 * 10**6
# Without its copies, a wheel unpacks to less than twice its size, and to less than this.
MAX_UNPACKED_BYTES = 10**9
# An empty file in the folder of a build whose ggml-cpu is that of another wheel.
CPU_LIBRARY_MARKER = "cpu-library-replaced"


def build_name(variant: Variant) -> str:
    # The most specific wheel tag names the CPU architecture and the version of the C library.
    platform = next(iter(sys_tags())).platform
    # On Windows, the ggml-cpu that a variant gets depends on the processor.
    suffix = "-avx2" if system.IS_WINDOWS and variant.cpu_index else ""
    return f"{variant.name}-{bindings.VERSION}-{platform}{suffix}"


def install(context: BuildContext, variant: Variant, downloads: Path, folder: Path) -> None:
    """Download a variant into `downloads`, resuming what is there, and unpack it in `folder`."""
    wheel = index.find_wheel(variant.name)
    cpu_wheel = _find_cpu_wheel(context, variant)
    _announce(context, variant, [each for each in (wheel, cpu_wheel) if each], downloads)
    downloads.mkdir(parents=True, exist_ok=True)
    # The largest download comes last, so that it is never wasted for want of a smaller one.
    runtime_wheels = _fetch_runtime(context, variant, downloads)
    cpu_path = None
    if cpu_wheel:
        cpu_path = index.fetch_wheel(cpu_wheel, downloads, context, "Fetching its CPU library")
    path = index.fetch_wheel(wheel, downloads, context, "Fetching the engine")
    unpack(path, folder, context, cpu_path, runtime_wheels)
    if cpu_path:
        (folder / CPU_LIBRARY_MARKER).touch()


def can_improve(variant: Variant, folder: Path) -> bool:
    """Whether a build in the cache lacks a better CPU library, which can be fetched now."""
    if not variant.cpu_index or (folder / CPU_LIBRARY_MARKER).exists():
        return False
    try:
        index.find_wheel(variant.cpu_index)
    except EngineError:
        return False
    return True


def _find_cpu_wheel(context: BuildContext, variant: Variant) -> index.Wheel | None:
    if not variant.cpu_index:
        return None
    try:
        return index.find_wheel(variant.cpu_index)
    except index.NoWheel:
        context.notify(
            f"the {variant.cpu_index} index has no wheel, so the engine keeps its own CPU library, "
            "which may not suit this processor"
        )
        return None


def _announce(
    context: BuildContext, variant: Variant, wheels: list[index.Wheel], downloads: Path
) -> None:
    """Say how much there is to fetch, or raise if the disk cannot hold it."""
    wheel_bytes = sum(wheel.size_bytes or 0 for wheel in wheels)
    stored_bytes = sum(path.stat().st_size for path in downloads.rglob("*") if path.is_file())
    needed_bytes = wheel_bytes + min(2 * wheel_bytes, MAX_UNPACKED_BYTES) - stored_bytes
    amounts = [size(wheel_bytes)] if wheel_bytes else []
    if variant.cuda_toolkit:
        needed_bytes += CUDA_DISK_BYTES
        amounts.append(f"about {size(CUDA_DOWNLOAD_BYTES)} more for NVIDIA's libraries")
    if stored_bytes:
        amounts.append(f"resuming at {size(stored_bytes)}")
    if needed_bytes > (free_bytes := shutil.disk_usage(context.root).free):
        raise WouldRecur(
            f"it needs {size(needed_bytes)} of disk space, "
            f"and {context.root} has {size(free_bytes)}",
            "free some, or set FIRESIDE_HOME to a folder on a larger disk",
        )
    detail = f" ({', '.join(amounts)})" if amounts else ""
    context.notify(f"fetching the prebuilt engine, once{detail}")


def _fetch_runtime(context: BuildContext, variant: Variant, downloads: Path) -> list[Path]:
    """Fetch the wheels of the libraries that a machine with only a GPU driver lacks."""
    wheels = []
    if variant.cuda_toolkit:
        requirement = f"cuda-toolkit[cudart,cublas]=={variant.cuda_toolkit}"
        folder = downloads / f"cuda-{variant.cuda_toolkit}"
        wheels += _pip_download(context, "Fetching NVIDIA's libraries", folder, requirement)
    if system.IS_WINDOWS:
        label = "Fetching the Visual C++ runtime"
        try:
            wheels += _pip_download(context, label, downloads / "msvc", *MSVC_RUNTIME)
        except EngineError as error:
            # Most machines have it from some other program.
            context.notify(f"the Visual C++ runtime was not fetched: {error.message}")
    return wheels


def _pip_download(context: BuildContext, label: str, folder: Path, *arguments: str) -> list[Path]:
    """Download wheels from the user's package index. pip skips those that `folder` has."""

    def on_line(line: str) -> None:
        if fetched := re.match(r"Progress (\d+) of ([1-9]\d*)", line):
            context.progress(label, int(fetched[1]), int(fetched[2]))

    context.progress(label)
    options = ["--no-cache-dir", "--only-binary", ":all:", "--progress-bar", "raw"]
    context.pip("download", *options, "--dest", folder, *arguments, on_line=on_line)
    return sorted(folder.glob("*.whl"))
