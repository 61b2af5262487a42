"""What this process may use of the machine: cores, memory and a GPU driver."""

import contextlib
import os
import platform
import re
from pathlib import Path
from typing import Any

from fireside.runtime.core import system

# Tests put a simulated machine's /proc, /sys and /dev here.
ROOT = Path("/")
# An AMD GPU with at most this much VRAM is taken to be integrated.
MAX_IGPU_VRAM_BYTES = 2 * 2**30


def num_cores() -> int:
    """The number of physical performance cores within the CPU quota. More threads are slower."""
    if system.IS_MACOS:
        # Every step would wait for a thread on an efficiency core. Intel Macs lack the first key.
        keys = ["hw.perflevel0.physicalcpu", "hw.physicalcpu"]
        return int(program_output("/usr/sbin/sysctl", "-n", *keys).split()[0])
    cpus = ROOT / "sys/devices/system/cpu"
    allowed = os.sched_getaffinity(0)
    physical = {
        _read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in allowed - _efficiency_cores() or allowed
    }
    return max(1, min([len(physical), *_cpu_quotas()]))


def total_memory() -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(limit for limit, _ in _memory_limits())])


def free_memory(models_bytes: int = 0) -> int:
    """The bytes that can be allocated without swapping or evicting another model's weights.

    `models_bytes` is what loaded models are known to hold.
    """
    import psutil

    # Its fields differ by system.
    memory: Any = psutil.virtual_memory()
    if system.IS_MACOS:
        # macOS keeps little free, and compresses other programs on demand. It wires GPU memory,
        # but only until that has been idle for three minutes. The system wires about a tenth.
        used_bytes = max(memory.wired, models_bytes + memory.total // 10 if models_bytes else 0)
        return max(0, int(memory.total - used_bytes))
    # Linux counts mapped files as available, and a loaded model is one.
    counts = dict(line.split()[:2] for line in _read(ROOT / "proc/meminfo").splitlines())
    mapped = max(0, int(counts["Mapped:"]) - int(counts["Shmem:"])) * 1024
    headrooms = [limit - used for limit, used in _memory_limits()]
    return max(0, min([int(memory.available) - mapped, *headrooms]))


def gpu_backend() -> str:
    """The back end that this machine's GPU driver serves: cuda, rocm, vulkan, metal or cpu."""
    if system.IS_MACOS:
        return "metal" if platform.machine() == "arm64" else "cpu"
    nvidia = ["dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1"]
    if any((ROOT / path).exists() for path in nvidia):
        return "cuda"
    # The kernel makes /dev/kfd for any AMD GPU, whether or not ROCm is installed.
    if (ROOT / "dev/kfd").exists() and (ROOT / "opt/rocm").exists():
        return "rocm"
    return "vulkan" if has_vulkan() else "cpu"


def has_vulkan() -> bool:
    drivers = [*ROOT.glob("usr/share/vulkan/icd.d/*.json"), *ROOT.glob("etc/vulkan/icd.d/*.json")]
    # Mesa installs its drivers everywhere, and virtual machines have a display but no GPU.
    vendors = {_read(path) for path in ROOT.glob("sys/class/drm/renderD*/device/vendor")}
    amd_intel_nvidia = {"0x1002", "0x8086", "0x10de"}
    return bool(drivers and vendors & amd_intel_nvidia)


def program_output(program: str | Path, *arguments: str) -> str:
    """What a program prints, or nothing if it is missing or hangs, as on a broken driver."""
    import subprocess

    try:
        run = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return run.stdout


def run_nvidia_smi(*arguments: str) -> str:
    import shutil

    program = shutil.which("nvidia-smi") or ROOT / "usr/lib/wsl/lib/nvidia-smi"
    return program_output(program, *arguments)


def nvidia_gpus(field: str) -> list[str]:
    """The driver's value of a field for each NVIDIA GPU."""
    return run_nvidia_smi(f"--query-gpu={field}", "--format=csv,noheader,nounits").split()


def vram_sizes_bytes() -> list[int]:
    """The memory of each NVIDIA or AMD card, by its driver. Intel's does not say."""
    if gpu_backend() == "cuda":
        return [int(size) * 2**20 for size in nvidia_gpus("memory.total") if size.isdecimal()]
    files = sorted(ROOT.glob("sys/class/drm/renderD*/device/mem_info_vram_total"))
    return [
        int(size)
        for size in map(_read, files)
        if size.isdecimal() and int(size) > MAX_IGPU_VRAM_BYTES
    ]


def processor_line() -> str:
    """The line in which Linux lists the processor's features; elsewhere nothing."""
    # Only as far as the first core's, since the whole file is slow to make on a large machine.
    with contextlib.suppress(OSError), (ROOT / "proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "").strip()
    return ""


def processor_features() -> list[str]:
    return processor_line().partition(":")[2].split()


def _efficiency_cores() -> set[int]:
    """The slow cores of a hybrid Intel processor, which Linux lists as in 12-15,20."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", _read(ROOT / "sys/devices/cpu_atom/cpus"))
    return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}


def _cpu_quotas() -> list[int]:
    quotas = []
    for group in _cgroups("cpu"):
        version1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or version1
        if quota.isdigit():
            quotas.append(int(quota) // int(period))
    return quotas


def _memory_limits() -> list[tuple[int, int]]:
    """Each limit on this process, with the part of it that programs hold or have mapped."""
    limits = []
    for group in _cgroups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            version1 = ["total_rss", "total_mapped_file"]
            used_keys = version1 if "total_rss" in stat else ["anon", "file_mapped"]
            limits.append((int(limit), sum(int(stat.get(name, 0)) for name in used_keys)))
    return limits


def _cgroups(controller: str) -> list[Path]:
    """The folders of this process's control group and of those above it, in cgroup v1 or v2."""
    groups = []
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            mount = ROOT / "sys/fs/cgroup" / controllers
            groups += [mount / level for level in [group, *group.parents]]
    return groups


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
