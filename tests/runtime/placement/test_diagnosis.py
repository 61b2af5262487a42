"""The cause that is named for slow steps, and when none is."""

from types import SimpleNamespace

import psutil
import pytest

from fireside.runtime.core import hardware
from fireside.runtime.core.status import DeviceShare
from fireside.runtime.ipc.plan import Plan
from fireside.runtime.placement import contention
from fireside.runtime.placement.diagnosis import Cause, Diagnosis, SlowRun

KERNELS = Cause("kernels", 0.05, 1.5, "unset it")


@pytest.fixture(autouse=True)
def eight_cores(monkeypatch):
    monkeypatch.setattr(hardware, "num_cores", lambda: 8)


def advice(run, threads=8, suspects=(), gpu=None, full_gpu=None):
    """Diagnose a model whose step should take 0.1 s."""
    shares = (DeviceShare("CPU", 9, 0),)
    if gpu:
        shares = (DeviceShare(gpu, 9, 0), DeviceShare("CPU", 0, 0))
    plan = Plan(1, 1, 1, threads, devices=(gpu,) if gpu else (), shares=shares)
    slowdown = Diagnosis("m", plan, 0.1, list(suspects), lambda: full_gpu)(run)
    return slowdown and slowdown.text


def test_threads_are_blamed_only_if_they_are_far_off_and_the_steps_are_slow():
    assert advice(SlowRun(0.4), threads=2) == (
        "m runs at 2.5 tok/s, and this machine allows about 10: "
        "it has 2 threads for 8 cores. Pass --threads 8"
    )
    assert "32 threads" in advice(SlowRun(0.4), threads=32)
    assert advice(SlowRun(0.14), threads=2) is None
    assert advice(SlowRun(0.19), threads=16) is None
    assert advice(SlowRun(0.4), threads=7) is None
    assert advice(SlowRun(0.4), threads=1, gpu="CUDA0") is None


def test_a_suspect_is_judged_against_the_speed_without_it():
    assert advice(SlowRun(0.1), suspects=[KERNELS]).endswith("about 20: unset it")
    assert advice(SlowRun(0.07), suspects=[KERNELS]) is None


def test_other_programs_hide_every_other_cause_and_are_named_only_if_they_last():
    assert advice(SlowRun(1, 2.5, contended_s=30), threads=32, suspects=[KERNELS]) is None
    assert advice(SlowRun(1, 2.5, contended_s=90)).endswith("pass --threads 5")
    assert "--threads 1" in advice(SlowRun(1, 2.5, contended_s=90), threads=4)
    assert advice(SlowRun(1, 1, contended_s=90), threads=1) is None


def test_paging_needs_both_a_busy_disk_and_full_ram(monkeypatch):
    reading = SlowRun(1, disk_read_bytes_per_s=10**9)
    monkeypatch.setattr(hardware, "free_memory", hardware.total_memory)
    assert advice(reading) is None
    monkeypatch.setattr(hardware, "free_memory", lambda: 0)
    assert "read from disk" in advice(reading)
    assert advice(SlowRun(1)) is None


def test_a_full_gpu_is_blamed_for_very_slow_steps():
    assert "shared memory" in advice(SlowRun(1), gpu="CUDA0", full_gpu="CUDA0")
    assert advice(SlowRun(0.3), gpu="CUDA0", full_gpu="CUDA0") is None
    assert advice(SlowRun(1), gpu="CUDA0") is None


@pytest.mark.parametrize(
    ("cpus", "cores", "allowed", "threads", "others", "taken"),
    [
        (2, 2, range(2), 2, 0.2, 0),
        (2, 2, range(2), 2, 1, 1),
        (16, 8, range(16), 8, 1, 0),
        (16, 8, range(16), 8, 6, 6),
        # Pinned to eight cores, and then with a quota of eight.
        (32, 32, range(24, 32), 8, 20, 0),
        (32, 32, range(8), 8, 2, 2),
        (64, 64, range(64), 8, 20, 0),
        (64, 64, range(64), 8, 59, 3),
    ],
)
def test_other_programs_count_once_they_can_slow_our_threads(
    monkeypatch, cpus, cores, allowed, threads, others, taken
):
    # The others fill the CPUs from the first.
    percents = [100 * min(1, max(0, others - cpu)) for cpu in range(cpus)]
    monkeypatch.setattr(contention, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(contention.time, "process_time", lambda: 0)
    monkeypatch.setattr(psutil, "cpu_percent", lambda percpu: percents)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: cores)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: allowed, raising=False)
    assert contention.ContentionMeter(threads).contended_cpus() == taken
