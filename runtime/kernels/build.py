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

from fireside.runtime.core.hardware import processor_features
from fireside.runtime.core.paths import cache_dir
from fireside.templates.events import Notice

SOURCES = Path(__file__).parent
BINDINGS = "llama-cpp-python"
# The engine that ggml_private.h was copied from: the versions of the bindings and of their ggml.
WRITTEN_FOR = ("0.3.38", "1.0.0")
FLAGS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-pthread"]
LIBRARY = ["-shared", "-fPIC", "-fvisibility=hidden"]
SETTING = "FIRESIDE_KERNELS"

_AVX2 = ["avx2", "fma", "f16c"]
_AVX512 = [*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"]
# The features that each needs, as Linux names them. The fastest is first.
INSTRUCTION_SETS = {
    "avx512-vnni": [*_AVX512, "avx512_vnni"],
    "avx-vnni": [*_AVX2, "avx_vnni"],
    "avx512": _AVX512,
    "avx2": _AVX2,
}


class KernelsUnused(Exception):
    """Why ggml's kernels run in place of ours, and what mends that if something is wrong."""

    def __init__(self, reason: str, hint: str = "") -> None:
        super().__init__(reason)
        self.reason, self.hint = reason, hint


class KernelBuild(NamedTuple):
    instructions: str
    path: Path


class KernelsInUse(NamedTuple):
    # The instruction set of our kernels, or nothing if ggml's run.
    instructions: str
    reason: str = ""
    # What mends it, if something is wrong.
    hint: str = ""

    def __str__(self) -> str:
        if not self.instructions:
            return f"ggml's CPU kernels run: {self.reason}"
        return f"fireside's CPU kernels run, for {self.instructions}"

    def notice(self) -> Notice:
        return Notice(f"{self}; {self.hint}", warning=True) if self.hint else Notice(str(self))


def runnable() -> list[str]:
    """The instruction sets that this machine has."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return []
    features = set(processor_features())
    return [name for name, needed in INSTRUCTION_SETS.items() if features.issuperset(needed)]


def ready(*, retry: bool = False) -> KernelBuild:
    """The best build for this machine, compiled if need be. Raises KernelsUnused.

    A compilation that has failed is tried again only with `retry`.
    """
    asked, choices = os.environ.get(SETTING, "").strip().lower(), runnable()
    named = asked not in ("", "on")
    if asked == "off":
        raise KernelsUnused(f"{SETTING} is off")
    if named and asked not in choices:
        raise KernelsUnused(
            f"{SETTING} is {asked!r}, which is no instruction set of this machine's",
            f"unset it, or set it to one of: {', '.join(['off', *choices])}",
        )
    if not choices:
        raise KernelsUnused("fireside's are for Linux on x86-64 processors with AVX2")
    check_version(importlib.metadata.version(BINDINGS), WRITTEN_FOR[0])
    # An older compiler may not know the newest instructions.
    for name in [asked] if named else choices:
        path = _built(name, retry)
        if path.exists():
            return KernelBuild(name, path)
    raise KernelsUnused(
        "fireside's did not compile", f"see {path.with_suffix('.log')}, then run: fireside setup"
    )


def check_version(found: str, expected: str) -> None:
    if found != expected:
        raise KernelsUnused(
            f"fireside's are for version {expected} of the engine, and this is {found}",
            "run: fireside setup",
        )


def command(instructions: str, extra: Sequence[str] = (), source: str = "plugin.cpp") -> list[str]:
    """The compiler's command line, but for its output.

    Nothing is linked: ggml's symbols are found as the kernels load, in the engine that is running.
    """
    features = [f"-m{feature.replace('_', '')}" for feature in INSTRUCTION_SETS[instructions]]
    headers = importlib.metadata.distribution(BINDINGS).locate_file("include")
    kind = LIBRARY if source == "plugin.cpp" else []
    return ["c++", *FLAGS, *kind, *features, *extra, f"-isystem{headers}", str(SOURCES / source)]


def file_name(instructions: str, extra: Sequence[str] = ()) -> str:
    """A name that changes with whatever changes the build."""
    digest = hashlib.sha256(repr([WRITTEN_FOR, FLAGS, extra, platform.libc_ver()]).encode())
    for source in sorted([*SOURCES.glob("*.h"), SOURCES / "plugin.cpp"]):
        digest.update(source.read_bytes())
    return f"{instructions}-{digest.hexdigest()[:12]}.so"


def _built(instructions: str, retry: bool) -> Path:
    """The path of the library, which is missing if it did not compile."""
    # A checkout's own environment has a folder for them, which all of its homes share.
    name = file_name(instructions)
    shared, own = Path(sys.prefix, "lib/fireside", name), cache_dir() / "engine/kernels" / name
    for path in (shared, own):
        if path.exists():
            return path
    if not shutil.which("c++"):
        raise KernelsUnused("there is no C++ compiler to build fireside's with")

    from filelock import FileLock

    path = shared if os.access(shared.parent, os.W_OK) else own
    log, partial = path.with_suffix(".log"), path.with_suffix(".part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent / "lock"):
            if not path.exists() and (retry or not log.exists()):
                run = subprocess.run([*command(instructions), "-o", partial], capture_output=True)
                if run.returncode:
                    log.write_bytes(run.stderr)
                else:
                    for outdated in path.parent.glob(f"{instructions}-{'?' * 12}.so"):
                        outdated.unlink()
                    partial.rename(path)
    except OSError as error:
        raise KernelsUnused(
            f"fireside's could not be built in {path.parent}: {error.strerror}",
            "make it writable, then run: fireside setup",
        ) from None
    return path
