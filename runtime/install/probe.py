"""Queries and tests the bindings in a child process, since a bad build crashes its loader."""

import re
import signal
import subprocess
from pathlib import Path

import msgspec

from fireside.runtime.core import bindings, gpu_driver, hardware
from fireside.runtime.core.child import python_command
from fireside.runtime.core.errors import EngineError
from fireside.runtime.install import toolchains
from fireside.runtime.kernels.build import KernelStatus
from fireside.runtime.placement.sizes import Device

# Long, because a driver may have to JIT-compile the kernels for a newer GPU.
TIMEOUT_S = 900
# The instruction sets that ggml has faster kernels for: Linux's name, then ggml's.
SIMD_FEATURES = {
    "avx2": "AVX2",
    "avx512f": "AVX512",
    "avx_vnni": "AVX_VNNI",
    "amx_int8": "AMX_INT8",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}

ILLEGAL_INSTRUCTION = "it was built for another processor, and died of an illegal instruction"
VC_RUNTIME_HINT = "the GPU's driver or Microsoft's Visual C++ Redistributable may be missing or old"
# On Windows, a process that crashes exits with one of these NTSTATUS codes.
NTSTATUS_CAUSES = {
    0xC0000005: "it crashed (access violation)",
    0xC0000017: "it ran out of memory",
    0xC000001D: ILLEGAL_INSTRUCTION,
    0xC00000FD: "it crashed (stack overflow)",
    0xC0000135: f"it cannot find a DLL; {VC_RUNTIME_HINT}",
    0xC0000139: f"a DLL lacks a function that it needs; {VC_RUNTIME_HINT}",
    0xC0000409: "it crashed (aborted)",
}
MIN_NTSTATUS_ERROR, STATUS_CONTROL_C_EXIT = 0xC0000000, 0xC000013A


class BindingsReport(msgspec.Struct, frozen=True):
    """What a build of the bindings supports, as llama/devices.py prints it."""

    gpus: list[Device]
    rpc: bool
    features: str
    kernels: KernelStatus = KernelStatus("")

    def cpu_features(self) -> list[str]:
        return re.findall(r"(\w+) = 1\b", self.features)

    def missing_cpu_features(self) -> list[str]:
        """List the CPU's instruction sets that compiling would add, and be faster with."""
        if not toolchains.can_compile():
            return []
        features = hardware.processor_features()
        missing = [name for flag, name in SIMD_FEATURES.items() if flag in features]
        missing = [name for name in missing if name not in self.cpu_features()]
        if self.gpus or self.kernels.instructions:
            # Beside a GPU, the CPU's few layers are memory-bound once they have AVX2. Our own
            # kernels are always compiled for this CPU, and beat ggml's AMX kernels too.
            return [name for name in missing if name == "AVX2"]
        return missing


def probe() -> BindingsReport:
    """Query the bindings that are in use."""
    folder = bindings.require()
    try:
        return report(folder)
    except EngineError as error:
        raise EngineError(
            f"the engine does not work: {error.message}", "run: fireside setup"
        ) from None


def report(folder: Path, *options: str) -> BindingsReport:
    last_line = _run(folder, "devices", *options).splitlines()[-1]
    return msgspec.json.decode(last_line, type=BindingsReport)


def self_test(folder: Path, backend: str) -> None:
    """Run a tiny model on `backend` with the bindings in `folder`, and raise if that fails."""
    _run(folder, "self_test", backend)


def gpu_memory() -> int:
    """Sum the bytes of VRAM on usable discrete GPUs. Before set-up, the driver is asked."""
    if gpu_driver.gpu_backend() in ("cpu", "metal"):
        return 0
    if not bindings.find():
        return sum(gpu_driver.vram_sizes_bytes())
    try:
        return sum(gpu.total_bytes for gpu in probe().gpus if gpu.kind == "discrete")
    except EngineError:
        return 0


def _run(folder: Path, module: str, *arguments: str) -> str:
    variables = {bindings.ENV_VAR: str(folder)}
    command, environment = python_command(f"fireside.runtime.llama.{module}", **variables)
    try:
        child = subprocess.run(
            [*command, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=environment,
            timeout=TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise EngineError(f"it did not answer in {TIMEOUT_S // 60} minutes") from None
    # Ctrl-C reaches the child too, and says nothing of the build.
    if child.returncode in (-signal.SIGINT, STATUS_CONTROL_C_EXIT):
        raise KeyboardInterrupt
    if child.returncode:
        raise EngineError(describe_exit(child.returncode, child.stderr.strip().splitlines()))
    return child.stdout


def describe_exit(status: int, lines: list[str]) -> str:
    """Explain why a child that loaded llama.cpp failed, from its exit status and its stderr."""
    if status == -signal.SIGILL:
        return ILLEGAL_INSTRUCTION
    cause = lines[-1] if lines else f"exit status {status}"
    # On Windows, ctypes turns a crash inside a call into an OSError.
    if crash := re.match(r"OSError: .*Windows Error (0x[c-f][0-9a-f]{7})", cause):
        status, lines = int(crash[1], 16), []
    elif crash := re.match(r"OSError: exception: (.*)", cause):
        return f"it crashed ({crash[1]})"
    if "Traceback (most recent call last):" in lines:
        return f"it cannot load its library: {_load_failure(cause)}"
    if status < 0:
        cause = f"it crashed ({signal.strsignal(-status)})"
    elif status >= MIN_NTSTATUS_ERROR:
        cause = NTSTATUS_CAUSES.get(status, f"it crashed (status 0x{status:X})")
    first_error = next(
        (line for line in lines if re.search("error|failed|ASSERT", line)), ""
    ).strip()
    return cause if first_error in ("", cause) else f"{cause}: {first_error}"


def _load_failure(exception: str) -> str:
    # Windows does not say which DLL is missing.
    if re.search(r"Could not find module|\[WinError 12[67]\]", exception):
        return f"a DLL that it needs was not found; {VC_RUNTIME_HINT}"
    # The bindings put the path of their own library before the loader's reason.
    return re.sub(r"^\w+: (Failed to load shared library '.*?': )?", "", exception)


def time_devices() -> None:
    """Time each device that has no fresh result, for forecasts of speed."""
    _run(bindings.require(), "speed_test")
