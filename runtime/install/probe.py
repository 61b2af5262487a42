"""Asking an engine about itself in a child process, since a bad one kills whatever loads it."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import msgspec

from fireside.runtime.core import bindings, hardware
from fireside.runtime.core.errors import EngineError
from fireside.runtime.kernels.build import KernelsInUse
from fireside.runtime.placement.sizes import Device

# A driver may first have to translate the kernels for a GPU that is newer than they are.
PATIENCE = 900
# Instructions that ggml has faster kernels for, as Linux names them and as ggml does.
WORTH_HAVING = {
    "avx2": "AVX2",
    "avx512f": "AVX512",
    "avx_vnni": "AVX_VNNI",
    "amx_int8": "AMX_INT8",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}


class EngineReport(msgspec.Struct, frozen=True):
    """What an engine reports, by way of llama/devices.py."""

    gpus: list[Device]
    rpc: bool
    features: str
    kernels: KernelsInUse = KernelsInUse("")

    def built_with(self) -> list[str]:
        return re.findall(r"(\w+) = 1\b", self.features)

    def gain_from_compiling(self) -> list[str]:
        """The processor's instructions that the engine lacks, where they would do the work."""
        features = hardware.processor_features()
        lacking = [name for flag, name in WORTH_HAVING.items() if flag in features]
        lacking = [name for name in lacking if name not in self.built_with()]
        if self.gpus or self.kernels.instructions:
            # Beside a GPU, the CPU's few layers wait for memory once it has AVX2. Our own kernels
            # are always compiled for this processor, and beat ggml's AMX kernels too.
            return [name for name in lacking if name == "AVX2"]
        return lacking


def probe() -> EngineReport:
    """The report of the engine that is in use."""
    folder = bindings.require()
    try:
        return report(folder)
    except EngineError as error:
        raise EngineError(
            f"the engine does not work: {error.message}", "run: fireside setup"
        ) from None


def report(folder: Path, *options: str) -> EngineReport:
    last = _run(folder, "devices", *options).splitlines()[-1]
    return msgspec.json.decode(last, type=EngineReport)


def try_out(folder: Path, backend: str) -> None:
    """Raise the cause, unless the engine in `folder` runs a tiny model on its device."""
    _run(folder, "trial", backend)


def gpu_memory() -> int:
    """The memory of the discrete GPUs that the engine can use, or will once it is set up."""
    if hardware.gpu_backend() in ("cpu", "metal"):
        return 0
    if not bindings.find():
        return sum(hardware.discrete_gpu_sizes())
    try:
        return sum(gpu.total for gpu in probe().gpus if gpu.kind == "discrete")
    except EngineError:
        return 0


def _run(folder: Path, module: str, *arguments: str) -> str:
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", f"fireside.runtime.llama.{module}", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=os.environ | {bindings.SETTING: str(folder)},
            timeout=PATIENCE,
        )
    except subprocess.TimeoutExpired:
        raise EngineError(f"it did not answer in {PATIENCE // 60} minutes") from None
    if child.returncode:
        raise EngineError(exit_cause(child.returncode, child.stderr.strip().splitlines()))
    return child.stdout


def exit_cause(status: int, lines: list[str]) -> str:
    if status == -signal.SIGILL:
        return "it was built for another processor, and died of an illegal instruction"
    last = lines[-1] if lines else f"exit status {status}"
    if "Traceback (most recent call last):" in lines:
        # The bindings put the path of their own library before the loader's reason.
        reason = re.sub(r"^\w+: (Failed to load shared library '.*?': )?", "", last)
        return f"it cannot load its library: {reason}"
    clue = next((line for line in lines if re.search("error|failed|ASSERT", line)), "").strip()
    if status < 0:
        last = f"it crashed ({signal.strsignal(-status)})"
    return last if clue in ("", last) else f"{last}: {clue}"
