"""The kernels for each instruction set, compiled strictly, and kept until their source changes."""

import os
import subprocess
from pathlib import Path

from filelock import FileLock

from fireside.runtime.kernels import build
from tests.support.sources import CACHE

STRICT = ("-Wall", "-Wextra", "-Werror")
# Builds that no user gets are optimised less, which halves the time to compile them.
SANITISER = ("-O1", "-fsanitize=address")
# Set for a run of pytest that has the sanitiser's library loaded.
SANITISED = "SANITISED_KERNELS" in os.environ
EMULATION = Path(__file__).with_name("emulated_vnni.h")
# What the VNNI builds are, but for the one instruction.
WITHOUT_VNNI = {"avx512-vnni": "avx512", "avx-vnni": "avx2"}


def compile_kernels(instructions, flags=STRICT):
    path = CACHE / "kernels" / build.file_name(instructions, flags)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            command = [*build.command(instructions, flags), "-o", path.with_suffix(".part")]
            run = subprocess.run(command, capture_output=True, text=True)
            assert run.returncode == 0, run.stderr[:4000]
            path.with_suffix(".part").rename(path)
    return path


def runnable_build(instructions):
    """A build that runs here, with VNNI emulated if need be; or None."""
    if instructions in build.supported_instruction_sets():
        return compile_kernels(instructions, SANITISER if SANITISED else STRICT)
    if WITHOUT_VNNI.get(instructions) in build.supported_instruction_sets() and not SANITISED:
        return compile_kernels(WITHOUT_VNNI[instructions], ("-O1", "-include", str(EMULATION)))
    return None
