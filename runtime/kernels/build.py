"""Choose the instruction set for this processor, and compile the kernels for it once."""

import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fireside.runtime.core import bindings, gpu_driver, system
from fireside.runtime.core.hardware import processor_features
from fireside.templates.events import Notice

SOURCES = Path(__file__).parent
# The versions of the bindings, and of their ggml, that ggml_private.h describes.
BINDINGS_VERSION, GGML_VERSION = "0.3.38", "1.0.0"
FLAGS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-pthread"]
SHARED_LIBRARY_FLAGS = ["-shared", "-fPIC", "-fvisibility=hidden"]
# As in the names of ggml's libraries.
GPU_BACKENDS = ["cuda", "hip", "vulkan"]

_AVX2 = ["avx2", "fma", "f16c"]
_AVX512 = [*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"]
# The features that each needs, as Linux names them. The fastest is first.
INSTRUCTION_SETS = {
    "avx512-vnni": [*_AVX512, "avx512_vnni"],
    "avx-vnni": [*_AVX2, "avx_vnni"],
    "avx512": _AVX512,
    "avx2": _AVX2,
}


class KernelsUnavailable(Exception):
    """Why ggml's kernels run in place of ours, with a hint if that is a fault."""

    def __init__(self, reason: str, hint: str = "") -> None:
        super().__init__(reason)
        self.reason, self.hint = reason, hint


class KernelBuild(NamedTuple):
    instructions: str
    path: Path

    @property
    def log(self) -> Path:
        """The errors of `c++`. The file exists only after a failure."""
        return self.path.with_suffix(".log")

    @property
    def zig_log(self) -> Path:
        """The same, of fetching and running Zig."""
        return zig_folder() / self.log.name

    def install(self, library: Path) -> None:
        """Move a finished library into place, and delete those of other versions."""
        # The move may be a copy, which no engine must load half of.
        partial = self.path.with_suffix(".part")
        shutil.move(library, partial)
        for outdated in self.path.parent.glob(f"{self.instructions}-{'?' * 12}.so"):
            outdated.unlink()
        partial.replace(self.path)


class KernelStatus(NamedTuple):
    """Whose CPU kernels run, and why."""

    # The instruction set of our kernels, or nothing if ggml's run.
    instructions: str
    reason: str = ""
    # Set only if ggml's run because of a fault.
    hint: str = ""

    def __str__(self) -> str:
        if not self.instructions:
            return f"ggml's CPU kernels run: {self.reason}"
        return f"fireside's CPU kernels run, for {self.instructions}"

    def notice(self) -> Notice:
        return Notice(f"{self}; {self.hint}", warning=True) if self.hint else Notice(str(self))


def supported_instruction_sets() -> list[str]:
    """The instruction sets that this machine has."""
    if not (system.IS_LINUX and platform.machine() == "x86_64"):
        return []
    features = set(processor_features())
    return [name for name, required in INSTRUCTION_SETS.items() if features.issuperset(required)]


def ensure_built(*, retry: bool = False) -> KernelBuild:
    """Return the best build for this machine, compiling it with `c++` if need be.

    Raises KernelsUnavailable. A compilation that has failed is tried again only with `retry`.
    """
    import importlib.metadata

    builds = _candidates()
    check_version(importlib.metadata.version(bindings.PACKAGE), BINDINGS_VERSION)
    # An older compiler may not know the newest instructions.
    for each in builds:
        if not each.path.exists() and shutil.which("c++"):
            _compile(each, retry)
        if each.path.exists():
            return each
    if is_zig_running():
        raise KernelsUnavailable("fireside's are being built in the background, with Zig")
    log = builds[0].zig_log if builds[0].zig_log.exists() else builds[-1].log
    if log.exists():
        raise KernelsUnavailable(
            "fireside's could not be built", f"see {log}, then run: fireside setup"
        )
    raise KernelsUnavailable(
        "there is no C++ compiler, and `fireside setup` has yet to build fireside's with Zig"
    )


def missing_build() -> KernelBuild | None:
    """Return the build that should run here, if there is none and `c++` cannot make one."""
    try:
        builds = _candidates()
    except KernelsUnavailable:
        return None
    if any(each.path.exists() for each in builds):
        return None
    if shutil.which("c++") and not all(each.log.exists() for each in builds):
        return None
    return builds[0]


def due_build() -> KernelBuild | None:
    """Return the missing build, if Zig is to make it unasked. `fireside setup` makes any."""
    missing = missing_build()
    if not missing or missing.zig_log.exists():
        return None
    # The kernels pack no weights of a model that is on a card.
    libraries = bindings.require() / bindings.LIBRARY_FOLDER
    has_gpu_backend = any(any(libraries.glob(f"*ggml-{name}*")) for name in GPU_BACKENDS)
    return None if has_gpu_backend and gpu_driver.vram_sizes_bytes() else missing


def has_zig_scratch() -> bool:
    """Whether a build with Zig is running, or was killed."""
    return (zig_folder() / "scratch").exists()


def zig_folder() -> Path:
    """Where `runtime/install/zig.py` has its lock, its scratch folder and its logs."""
    return _cache_folder() / "zig"


def is_zig_running() -> bool:
    from filelock import FileLock, Timeout

    if not has_zig_scratch():
        return False
    try:
        with FileLock(zig_folder() / "lock", blocking=False):
            return False
    except Timeout:
        return True


def check_version(found: str, expected: str) -> None:
    if found != expected:
        raise KernelsUnavailable(
            f"fireside's are for version {expected} of the engine, and this is {found}",
            "run: fireside setup",
        )


def command(
    instructions: str, extra_flags: Sequence[str] = (), source: str = "plugin.cpp"
) -> list[str]:
    """The compiler's command line, but for its output.

    Nothing is linked: ggml's symbols are found as the kernels load, in the running process.
    """
    link_flags = SHARED_LIBRARY_FLAGS if source == "plugin.cpp" else []
    return ["c++", *compile_flags(instructions), *link_flags, *extra_flags, str(SOURCES / source)]


def compile_flags(instructions: str) -> list[str]:
    features = [f"-m{feature.replace('_', '')}" for feature in INSTRUCTION_SETS[instructions]]
    return [*FLAGS, *features, f"-isystem{bindings.require() / 'include'}"]


@functools.cache
def file_name(instructions: str, extra_flags: tuple[str, ...] = ()) -> str:
    """Name a build by a hash of everything that affects it."""
    inputs = [(BINDINGS_VERSION, GGML_VERSION), FLAGS, extra_flags, platform.libc_ver()]
    digest = hashlib.sha256(repr(inputs).encode())
    for source in sorted([*SOURCES.glob("*.h"), SOURCES / "plugin.cpp"]):
        digest.update(source.read_bytes())
    return f"{instructions}-{digest.hexdigest()[:12]}.so"


def _candidates() -> list[KernelBuild]:
    """List the builds that may run here, best first, whether or not they exist."""
    setting = bindings.kernels_setting()
    if setting == "off":
        raise KernelsUnavailable(f"{bindings.KERNELS_ENV_VAR} is off")
    if not system.IS_LINUX:
        raise KernelsUnavailable("fireside's are for Linux only")
    choices = supported_instruction_sets()
    if setting not in ("on", *choices):
        raise KernelsUnavailable(
            f"{bindings.KERNELS_ENV_VAR} is {setting!r}, "
            "which is no instruction set of this machine's",
            f"unset it, or set it to one of: {', '.join(['off', *choices])}",
        )
    if not choices:
        raise KernelsUnavailable("fireside's are for x86-64 processors with AVX2")
    names = [setting] if setting in choices else choices
    return [KernelBuild(name, _library_path(name)) for name in names]


def _library_path(instructions: str) -> Path:
    """Return where the library is, or else where it is to go."""
    # A checkout's own environment has a folder for builds, which all of its homes share.
    name = file_name(instructions)
    in_environment, in_cache = Path(sys.prefix, "lib/fireside", name), _cache_folder() / name
    for path in (in_environment, in_cache):
        if path.exists():
            return path
    return in_environment if os.access(in_environment.parent, os.W_OK) else in_cache


def _cache_folder() -> Path:
    return bindings.install_root() / "kernels"


def _compile(build: KernelBuild, retry: bool) -> None:
    from filelock import FileLock

    folder, partial = build.path.parent, build.path.with_suffix(".part")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if build.path.exists() or (build.log.exists() and not retry):
                return
            run = subprocess.run([*command(build.instructions), "-o", partial], capture_output=True)
            if run.returncode:
                build.log.write_bytes(run.stderr)
            else:
                build.install(partial)
    except OSError as error:
        raise KernelsUnavailable(
            f"fireside's could not be built in {folder}: {error.strerror}",
            "make it writable, then run: fireside setup",
        ) from None
