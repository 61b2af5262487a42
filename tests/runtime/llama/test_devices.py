"""The kind and usable memory of simulated GPUs."""

import psutil
import pytest

from fireside.runtime.core.status import DeviceShare
from fireside.runtime.llama import devices


def simulate_gpu(monkeypatch, name, description, reported, size):
    def memory(_, *figures):
        for figure in figures:
            figure._obj.value = int(size)

    answers = {"count": 1, "at": 0, "type": reported, "name": name, "description": description}
    for call, answer in answers.items():
        monkeypatch.setattr(devices, f"_device_{call}", lambda *_, answer=answer: answer)
    monkeypatch.setattr(devices, "_device_memory", memory)


@pytest.mark.parametrize(("name", "lost"), [("MTL0", 10**8), ("CUDA0", 0)])
def test_other_models_are_subtracted_where_the_driver_does_not_see_them(monkeypatch, name, lost):
    simulate_gpu(monkeypatch, name.encode(), b"Apple M2", devices.GPU, 10**9)
    others = (DeviceShare(name, 9, 10**8), DeviceShare("CPU", 0, 10**7))
    assert devices.gpus()[0].usable_bytes - devices.gpus(others)[0].usable_bytes == lost


@pytest.mark.parametrize(
    ("name", "description", "reported", "share_of_ram", "kinds"),
    [
        (b"MTL0", b"Apple M2", devices.GPU, 0.75, ["integrated"]),
        (b"MTL0", b"Intel(R) Iris(TM) Plus Graphics", devices.GPU, 0.1, []),
        (b"Vulkan0", b"AMD Radeon 780M", devices.INTEGRATED_GPU, 0.5, ["integrated"]),
        (b"Vulkan0", b"AMD Radeon 8060S", devices.INTEGRATED_GPU, 3, ["discrete"]),
    ],
)
def test_which_gpus_draw_on_ram(monkeypatch, name, description, reported, share_of_ram, kinds):
    size = share_of_ram * psutil.virtual_memory().total
    simulate_gpu(monkeypatch, name, description, reported, size)
    assert [gpu.kind for gpu in devices.gpus()] == kinds
