"""What this process may use of the machine: cores and memory."""

import contextlib
import os
import re
import sys
from pathlib import Path
from typing import Any

from fireside.runtime.core import system

if sys.platform == "win32":
    from fireside.runtime.core.system.windows import processor

# Tests put a simulated machine's /proc, /sys and /dev here.
ROOT = Path("/")
# A cache never grows into the last of the memory, which compute buffers and other programs need.
MEMORY_RESERVE_FRACTION, MAX_MEMORY_RESERVE_BYTES = 0.05, 300 * 10**6


def num_cores() -> int:
    """The number of physical performance cores within the CPU quota. More threads are slower."""
    if system.IS_MACOS:
        # Every step would wait for a thread on an efficiency core. Intel Macs lack the first key.
        keys = ["hw.perflevel0.physicalcpu", "hw.physicalcpu"]
        return int(program_output("/usr/sbin/sysctl", "-n", *keys).split()[0])
    if sys.platform == "win32":
        import psutil

        return min(processor.num_performance_cores(), len(psutil.Process().cpu_affinity()))
    cpus = ROOT / "sys/devices/system/cpu"
    allowed = os.sched_getaffinity(0)
    physical = {
        read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in allowed - _efficiency_cores() or allowed
    }
    return max(1, min([len(physical), *_cpu_quotas()]))


def total_memory() -> int:
    import psutil

    installed = psutil.virtual_memory().total
    return min([installed, *(limit for limit, _, _ in _memory_limits())])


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
    if system.IS_WINDOWS:
        return int(memory.available)
    # Linux counts mapped files as available, and a loaded model is one.
    counts = _meminfo_bytes()
    mapped = max(0, counts["Mapped"] - counts["Shmem"])
    headrooms = [limit - anonymous - files for limit, anonymous, files in _memory_limits()]
    return max(0, min([int(memory.available) - mapped, *headrooms]))


def memory_reserve() -> int:
    return min(int(MEMORY_RESERVE_FRACTION * total_memory()), MAX_MEMORY_RESERVE_BYTES)


def memory_headroom(*, swap: bool) -> int:
    """The bytes that can be taken before only the reserve is left. Negative once it is in use.

    Unlike `free_memory`, this counts all that the system would reclaim before it killed a process:
    mapped files, and with `swap` the space to swap to.
    """
    import psutil

    # macOS grows its swap on demand, and Windows has swap for all that it lets a process allocate.
    if swap and (system.IS_MACOS or system.IS_WINDOWS):
        return sys.maxsize
    available = int(psutil.virtual_memory().available)
    if swap:
        available += _meminfo_bytes().get("SwapFree", 0)
    headrooms = [limit - anonymous for limit, anonymous, _ in _memory_limits()]
    return min([available, *headrooms]) - memory_reserve()


def program_output(program: str | Path, *arguments: str) -> str:
    """What a program prints, or nothing if it is missing or hangs, as on a broken driver."""
    import subprocess

    try:
        run = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return run.stdout


def processor_line() -> str:
    """The line in which Linux lists the processor's features; elsewhere nothing."""
    # Only as far as the first core's, since the whole file is slow to make on a large machine.
    with contextlib.suppress(OSError), (ROOT / "proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "").strip()
    return ""


def processor_features() -> list[str]:
    if sys.platform == "win32":
        return processor.features()
    return processor_line().partition(":")[2].split()


def _efficiency_cores() -> set[int]:
    """The slow cores of a hybrid Intel processor, which Linux lists as in 12-15,20."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", read(ROOT / "sys/devices/cpu_atom/cpus"))
    return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}


def _cpu_quotas() -> list[int]:
    quotas = []
    for group in _cgroups("cpu"):
        version1 = [read(group / "cpu.cfs_quota_us"), read(group / "cpu.cfs_period_us")]
        quota, period = read(group / "cpu.max").split() or version1
        if quota.isdigit():
            quotas.append(int(quota) // int(period))
    return quotas


def _meminfo_bytes() -> dict[str, int]:
    fields = re.findall(r"(\S+): +(\d+) kB", read(ROOT / "proc/meminfo"))
    return {name: int(kib) * 1024 for name, kib in fields}


def _memory_limits() -> list[tuple[int, int, int]]:
    """Each limit on this process, with the parts of it that programs hold and have mapped."""
    limits = []
    for group in _cgroups("memory"):
        limit = read(group / "memory.max") or read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            stat = dict(line.split() for line in read(group / "memory.stat").splitlines())
            version1 = ["total_rss", "total_mapped_file"]
            used_keys = version1 if "total_rss" in stat else ["anon", "file_mapped"]
            anonymous, files = (int(stat.get(name, 0)) for name in used_keys)
            limits.append((int(limit), anonymous, files))
    return limits


def _cgroups(controller: str) -> list[Path]:
    """The folders of this process's control group and of those above it, in cgroup v1 or v2."""
    groups = []
    for line in read(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            mount = ROOT / "sys/fs/cgroup" / controllers
            groups += [mount / level for level in [group, *group.parents]]
    return groups


def read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
