"""Cores and memory, on simulated Linux machines."""

import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from fireside.runtime.core import hardware

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="simulates /proc and /sys")
GB = 10**9


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    memory = SimpleNamespace(available=20 * GB, total=32 * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)

    def write(files):
        for name, text in ({"proc/meminfo": "Mapped: 0 kB\nShmem: 0 kB"} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def test_two_threads_of_one_core_count_once(simulate):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    simulate({siblings.format(n): f"{n % 4},{n % 4 + 4}" for n in range(8)})
    assert hardware.num_cores() == 4


@pytest.mark.parametrize(("efficient", "cores"), [("2-5,7", 3), ("0-15", 8)])
def test_efficiency_cores_count_only_if_there_are_no_others(simulate, efficient, cores):
    simulate({"sys/devices/cpu_atom/cpus": efficient})
    assert hardware.num_cores() == cores


@pytest.mark.parametrize(
    ("quota", "cores"), [("max 100000", 8), ("250000 100000", 2), ("50000 100000", 1)]
)
def test_a_quota_on_a_parent_group_limits_the_cores(simulate, quota, cores):
    simulate({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": quota})
    assert hardware.num_cores() == cores


def test_a_container_limits_memory(simulate):
    simulate(
        {
            "proc/self/cgroup": "0::/",
            "sys/fs/cgroup/memory.max": GB,
            "sys/fs/cgroup/memory.stat": "anon 200000000\nfile 700000000\nfile_mapped 100000000",
        }
    )
    assert (hardware.total_memory(), hardware.free_memory()) == (GB, 700_000_000)


def test_the_older_control_groups_limit_too(simulate):
    simulate(
        {
            "proc/self/cgroup": "4:memory:/docker/x\n3:cpu,cpuacct:/docker/x",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": GB,
            "sys/fs/cgroup/memory/memory.stat": "total_rss 250000000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 300000,
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
        }
    )
    assert (hardware.num_cores(), hardware.free_memory()) == (3, 750_000_000)


def test_a_mapped_model_is_not_free_memory(simulate):
    simulate({"proc/meminfo": "Mapped: 5000000 kB\nShmem: 0 kB"})
    assert hardware.free_memory() == 20 * GB - 5_120_000_000


def test_a_cache_may_grow_over_mapped_files_and_into_swap_but_not_into_the_reserve(simulate):
    simulate({"proc/meminfo": "Mapped: 5000000 kB\nShmem: 0 kB\nSwapFree: 1000000 kB"})
    assert hardware.memory_headroom(swap=False) == 19_700_000_000
    assert hardware.memory_headroom(swap=True) == 19_700_000_000 + 1_024_000_000


def test_a_cache_stops_short_of_a_containers_limit_whatever_swap_the_host_has(simulate):
    simulate(
        {
            "proc/meminfo": "SwapFree: 1000000 kB",
            "proc/self/cgroup": "0::/",
            "sys/fs/cgroup/memory.max": GB,
            "sys/fs/cgroup/memory.stat": "anon 200000000\nfile_mapped 100000000",
        }
    )
    assert hardware.memory_headroom(swap=True) == 750_000_000


def test_on_a_mac_a_model_is_not_free_memory_once_it_is_no_longer_wired(monkeypatch):
    def free(wired, models):
        memory = SimpleNamespace(total=30 * GB, wired=wired * GB)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
        return hardware.free_memory(models * GB) / GB

    monkeypatch.setattr(hardware.system, "IS_MACOS", True)
    assert [free(3, 0), free(13, 10), free(3, 10)] == [27, 17, 17]
