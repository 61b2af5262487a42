"""Which measurements are kept, and for how long."""

import time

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


def test_a_busy_machine_is_measured_again_until_it_is_quiet(next_results):
    next_results += [(20, True), (10, True), (30, False)]
    assert [ram_bandwidth() for _ in range(4)] == [20, 20, 30, 30]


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


def test_an_engines_timing_beats_rams_unless_the_machine_was_busy(next_results):
    next_results += [(30, False)]
    speed_cache.store("CPU", Measurement(DeviceSpeed(5), was_busy=True), 600)
    assert machine().speeds["CPU"].bytes_per_s > 20
    speed_cache.store("CPU", Measurement(DeviceSpeed(7)), 600)
    assert machine().speeds["CPU"].bytes_per_s == 7


def test_a_timing_is_of_the_gpu_of_that_kind_and_size(next_results, monkeypatch):
    next_results += [(30, False)]
    monkeypatch.setattr(gpu_driver, "gpu_backend", lambda: "vulkan")
    monkeypatch.setattr(gpu_driver, "vram_sizes_bytes", lambda: [8 * GIB, 24 * GIB])
    for name, kind, size in [("Vulkan0", "discrete", 23.6), ("Vulkan1", "integrated", 8)]:
        gpu = Device(name, "", kind, 0, int(size * GIB))
        speed_cache.store(name, Measurement(DeviceSpeed(900), gpu=gpu), 600)
    assert machine().speeds.keys() == {"CPU", "GPU1"}
    monkeypatch.setattr(gpu_driver, "vram_sizes_bytes", list)
    assert [gpu.kind for gpu in machine().gpus] == ["discrete"] and "GPU0" in machine().speeds
