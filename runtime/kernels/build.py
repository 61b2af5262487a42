"""Choose the instruction set for this processor, and compile the kernels for it once."""

import hashlib
import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fireside.runtime.core import system
from fireside.runtime.core.hardware import processor_features
from fireside.runtime.core.paths import cache_dir
from fireside.templates.events import Notice

SOURCES = Path(__file__).parent
BINDINGS = "llama-cpp-python"
# The versions of the bindings, and of their ggml, that ggml_private.h describes.
BINDINGS_VERSION, GGML_VERSION = "0.3.38", "1.0.0"
FLAGS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-pthread"]
SHARED_LIBRARY_FLAGS = ["-shared", "-fPIC", "-fvisibility=hidden"]
ENV_VARIABLE = "FIRESIDE_KERNELS"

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
    """Return the best build for this machine, compiling it if need be. Raises KernelsUnused.

    A compilation that has failed is tried again only with `retry`.
    """
    setting, choices = (
        os.environ.get(ENV_VARIABLE, "").strip().lower(),
        supported_instruction_sets(),
    )
    is_named = setting not in ("", "on")
    if setting == "off":
        raise KernelsUnavailable(f"{ENV_VARIABLE} is off")
    if is_named and setting not in choices:
        raise KernelsUnavailable(
            f"{ENV_VARIABLE} is {setting!r}, which is no instruction set of this machine's",
            f"unset it, or set it to one of: {', '.join(['off', *choices])}",
        )
    if not choices:
        raise KernelsUnavailable("fireside's are for Linux on x86-64 processors with AVX2")
    check_version(importlib.metadata.version(BINDINGS), BINDINGS_VERSION)
    # An older compiler may not know the newest instructions.
    for name in [setting] if is_named else choices:
        path = _find_or_compile(name, retry)
        if path.exists():
            return KernelBuild(name, path)
    raise KernelsUnavailable(
        "fireside's did not compile", f"see {path.with_suffix('.log')}, then run: fireside setup"
    )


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
    features = [f"-m{feature.replace('_', '')}" for feature in INSTRUCTION_SETS[instructions]]
    headers = importlib.metadata.distribution(BINDINGS).locate_file("include")
    link_flags = SHARED_LIBRARY_FLAGS if source == "plugin.cpp" else []
    return [
        "c++",
        *FLAGS,
        *link_flags,
        *features,
        *extra_flags,
        f"-isystem{headers}",
        str(SOURCES / source),
    ]


def file_name(instructions: str, extra_flags: Sequence[str] = ()) -> str:
    """Name a build by a hash of everything that affects it."""
    inputs = [(BINDINGS_VERSION, GGML_VERSION), FLAGS, extra_flags, platform.libc_ver()]
    digest = hashlib.sha256(repr(inputs).encode())
    for source in sorted([*SOURCES.glob("*.h"), SOURCES / "plugin.cpp"]):
        digest.update(source.read_bytes())
    return f"{instructions}-{digest.hexdigest()[:12]}.so"


def _find_or_compile(instructions: str, retry: bool) -> Path:
    """Return the path of the library, which does not exist if it failed to compile."""
    # A checkout's own environment has a folder for builds, which all of its homes share.
    name = file_name(instructions)
    in_environment, in_cache = (
        Path(sys.prefix, "lib/fireside", name),
        cache_dir() / "engine/kernels" / name,
    )
    for path in (in_environment, in_cache):
        if path.exists():
            return path
    if not shutil.which("c++"):
        raise KernelsUnavailable("there is no C++ compiler to build fireside's with")

    from filelock import FileLock

    path = in_environment if os.access(in_environment.parent, os.W_OK) else in_cache
    log, partial = path.with_suffix(".log"), path.with_suffix(".part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent / "lock"):
            # A log marks an earlier failure.
            if not path.exists() and (retry or not log.exists()):
                run = subprocess.run([*command(instructions), "-o", partial], capture_output=True)
                if run.returncode:
                    log.write_bytes(run.stderr)
                else:
                    for outdated in path.parent.glob(f"{instructions}-{'?' * 12}.so"):
                        outdated.unlink()
                    partial.rename(path)
    except OSError as error:
        raise KernelsUnavailable(
            f"fireside's could not be built in {path.parent}: {error.strerror}",
            "make it writable, then run: fireside setup",
        ) from None
    return path
