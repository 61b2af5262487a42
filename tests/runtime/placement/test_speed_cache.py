"""Which measurements are kept, and for how long."""

import time

import numpy as np
import pytest

from fireside.runtime.core import gpu_driver, hardware
from fireside.runtime.placement import bandwidth, speed_cache
from fireside.runtime.placement.machine import GIB, this_machine
from fireside.runtime.placement.sizes import Device
from fireside.runtime.placement.speed import DeviceSpeed
from fireside.runtime.placement.speed_cache import Measurement


@pytest.fixture
def next_results(home, monkeypatch):
    """What the coming measurements of RAM will find, as bytes per second and whether it is busy."""
    results = []

    def measure():
        bytes_per_s, was_busy = results.pop(0)
        return Measurement(DeviceSpeed(bytes_per_s), was_busy)

    monkeypatch.setattr(bandwidth, "_measure_ram", measure)
    return results


def machine():
    return this_machine.__wrapped__()


def ram_bandwidth():
    return round(bandwidth.estimate_cpu_speed(True).speed.bytes_per_s / bandwidth.EFFICIENCY)


def test_a_busy_machine_is_measured_again_after_a_while(next_results, monkeypatch):
    next_results += [(20, True), (10, True), (30, False)]
    start = time.time()
    for minutes, expected, left in [(0, 20, 2), (1, 20, 2), (11, 20, 1), (22, 30, 0), (99, 30, 0)]:
        monkeypatch.setattr(time, "time", lambda minutes=minutes: start + minutes * 60)
        assert (ram_bandwidth(), len(next_results)) == (expected, left)


def test_the_buffer_leaves_half_of_the_free_memory(monkeypatch):
    sizes = []
    monkeypatch.setattr(hardware, "free_memory", lambda: 2**27)
    monkeypatch.setattr(bandwidth, "DURATION_S", 1e-9)
    monkeypatch.setattr(np, "ones", lambda size, _: sizes.append(size) or np.zeros(1))
    assert bandwidth._measure_ram().was_busy and 0 < sum(sizes) <= 2**26


def test_a_gpus_slower_timing_replaces_only_that_of_another_gpu(home):
    def store(speed, subject):
        gpu = Device("CUDA0", subject, "discrete", 0)
        return speed_cache.store("CUDA0", Measurement(speed, False, subject, gpu)).speed

    store(DeviceSpeed(900), "A")
    assert store(DeviceSpeed(200, 0, 5), "A") == DeviceSpeed(900, 0, 5)
    assert store(DeviceSpeed(200), "B") == DeviceSpeed(200)


@pytest.mark.parametrize("days", [8, -1])
def test_a_measurement_expires(next_results, monkeypatch, days):
    next_results += [(30, False), (10, False)]
    assert ram_bandwidth() == 30
    later = time.time() + days * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert ram_bandwidth() == 10


def test_another_machine_or_choice_of_kernels_has_its_own(next_results, monkeypatch):
    next_results += [(30, False), (20, False), (10, False)]
    assert ram_bandwidth() == 30
    with monkeypatch.context() as patch:
        patch.setattr(hardware, "num_cores", lambda: 999)
        assert ram_bandwidth() == 20
        patch.setenv("FIRESIDE_KERNELS", "off")
        assert ram_bandwidth() == 10
    assert ram_bandwidth() == 30


@pytest.mark.parametrize(("old", "new"), [('n":1', 'n":2'), ("{", ""), ('s":30', 's":0')])
def test_a_damaged_file_or_another_version_is_a_miss(next_results, home, old, new):
    next_results += [(30, False), (10, False)]
    ram_bandwidth()
    [file] = (home / "cache/speed").iterdir()
    file.write_bytes(file.read_bytes().replace(old.encode(), new.encode()))
    assert ram_bandwidth() == 10


def test_a_cache_that_cannot_be_written_is_no_error(next_results, home):
    (home / "cache").write_bytes(b"a file")
    next_results += [(30, False)]
    assert ram_bandwidth() == 30


def test_an_engines_timing_beats_rams(next_results):
    next_results += [(30, False)]
    assert machine().speeds["CPU"].bytes_per_s > 20
    speed_cache.store("CPU", Measurement(DeviceSpeed(7)))
    assert machine().speeds["CPU"].bytes_per_s == 7


def test_a_timing_is_of_the_gpu_of_that_kind_and_size(next_results, monkeypatch):
    next_results += [(30, False)]
    monkeypatch.setattr(gpu_driver, "gpu_backend", lambda: "vulkan")
    monkeypatch.setattr(gpu_driver, "vram_sizes_bytes", lambda: [8 * GIB, 24 * GIB])
    for name, kind, size in [("Vulkan0", "discrete", 23.6), ("Vulkan1", "integrated", 8)]:
        gpu = Device(name, "", kind, 0, int(size * GIB))
        speed_cache.store(name, Measurement(DeviceSpeed(900), gpu=gpu))
    assert machine().speeds.keys() == {"CPU", "GPU1"}
    monkeypatch.setattr(gpu_driver, "vram_sizes_bytes", list)
    assert [gpu.kind for gpu in machine().gpus] == ["discrete"] and "GPU0" in machine().speeds


@pytest.mark.parametrize("setting", ["off", "OFF", " Off "])
def test_kernels_that_are_off_in_any_case_pack_no_weights(next_results, monkeypatch, setting):
    next_results.append((20, False))
    monkeypatch.setenv("FIRESIDE_KERNELS", setting)
    assert not machine().packs_weights
