"""The forecast made before a download agrees with the plan made from llama.cpp's dry runs."""

from dataclasses import replace

import pytest

from fireside.runtime.core import gpu_driver, hardware
from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.engine.fitting import measure_problem
from fireside.runtime.ipc.messages import Load
from fireside.runtime.placement import bandwidth, forecast
from fireside.runtime.placement.machine import GIB, Machine, this_machine
from fireside.runtime.placement.sizes import Device, Ram
from fireside.runtime.placement.speed import DeviceSpeed
from fireside.runtime.placement.speed_cache import Measurement
from fireside.runtime.store import catalogue
from fireside.runtime.store.header import read_header
from tests.support.shapes import SHAPES

# A backend, the gigabytes of RAM, and those of each discrete GPU.
MACHINES = [("cuda", 32, [size]) for size in (4, 6, 8, 12, 16, 24)]
MACHINES += [("cuda", 16, [8]), ("cuda", 64, [24, 24]), ("vulkan", 32, [16]), ("vulkan", 16, [])]
MACHINES += [(kind, size, []) for kind in ("metal", "cpu") for size in (8, 16, 24, 32, 64)]


@pytest.fixture
def simulate(home, tmp_path, monkeypatch):
    monkeypatch.setattr(bandwidth, "_measure_ram", lambda: Measurement(DeviceSpeed(1)))

    def machine(backend, ram, gpus):
        root = tmp_path / f"{backend}-{ram}-{gpus}"
        root.mkdir()
        for number, size in enumerate([*gpus, 0.5]):
            folder = root / f"sys/class/drm/renderD{number}/device"
            folder.mkdir(parents=True)
            (folder / "mem_info_vram_total").write_text(f"{int(size * GIB)}\n")
        with monkeypatch.context() as patch:
            patch.setattr(hardware, "ROOT", root)
            patch.setattr(gpu_driver, "gpu_backend", lambda: backend)
            patch.setattr(hardware, "total_memory", lambda: ram * GIB)
            return this_machine.__wrapped__()

    return machine


@pytest.mark.posix("simulates Linux's /sys")
def test_the_drivers_say_what_gpus_there_are(simulate):
    def gpus(*machine):
        return [(gpu.kind, gpu.total_bytes / GIB) for gpu in simulate(*machine).gpus]

    assert gpus("cuda", 64, [24, 8]) == [("discrete", 24), ("discrete", 8)]
    assert gpus("vulkan", 32, [16]) == [("discrete", 16)]
    assert gpus("vulkan", 16, []) == [("integrated", 8)]
    assert gpus("metal", 24, []) == [("integrated", 16)]
    assert gpus("cpu", 16, [8]) == []


def scale_memory(machine, factor):
    gpus = [
        Device(g.name, "", g.kind, int(g.usable_bytes * factor), g.total_bytes)
        for g in machine.gpus
    ]
    return Machine(gpus, Ram(*(int(size * factor) for size in machine.ram)), machine.packs_weights)


@pytest.mark.parametrize("name", SHAPES)
def test_the_forecast_matches_the_real_fit_within_5_percent_of_memory(simulate, tmp_path, name):
    model, head = SHAPES[name](tmp_path)
    read = forecast.footprint_of(read_header(model, [forecast.WINDOW_PATTERN_KEY]))
    # llama.cpp knows no such GPU, and so does its dry runs on the CPU.
    unknown = [Device("simulated", "", "discrete", 0)]
    with measure_problem(Load(name, str(model), LoadOptions()), head, unknown, Ram(0, 0)) as (
        real,
        _,
    ):

        def real_fit(machine):
            # The simulated machine decides this, and not the processor that runs the test.
            weights = real.weights._replace(packed=machine.packs_weights)
            on_machine = replace(real, weights=weights, devices=machine.gpus, ram=machine.ram)
            return forecast.fit_of(on_machine.select_devices().solve())

        for kind in MACHINES:
            machine = simulate(*kind)
            for footprint in (read, catalogue.entries()[name].footprint):
                near = (real_fit(scale_memory(machine, factor)) for factor in (1, 0.95, 1.05))
                assert forecast.forecast(footprint, machine).fit in near, kind
