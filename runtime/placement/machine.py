"""Estimate this machine's memory with nothing else running, without loading llama.cpp."""

import platform
from typing import NamedTuple

from fireside.runtime.core import gpu_driver, hardware, system
from fireside.runtime.placement.sizes import Device, DeviceKind, Ram, usable_gpu_bytes

GIB = 2**30
# What the operating system and a desktop take, of RAM and of a discrete GPU.
SYSTEM_RAM_FRACTION, SYSTEM_VRAM_BYTES = 0.1, GIB // 2


class Machine(NamedTuple):
    gpus: list[Device]
    ram: Ram
    # Whether our CPU kernels run here, and so repack weights. See `Weights.packed`.
    packs_weights: bool = False


def this_machine() -> Machine:
    ram_bytes, backend = hardware.total_memory(), gpu_driver.gpu_backend()
    ram = Ram(int(ram_bytes * (1 - SYSTEM_RAM_FRACTION)), ram_bytes)
    is_x86_linux = system.IS_LINUX and platform.machine() == "x86_64"
    return Machine(_gpus(backend, ram_bytes), ram, is_x86_linux and backend != "metal")


def _gpus(backend: str, ram_bytes: int) -> list[Device]:
    if backend == "cpu":
        return []
    if backend == "metal":
        # Metal's recommended working set.
        working_set = ram_bytes * 2 // 3 if ram_bytes <= 32 * GIB else ram_bytes * 3 // 4
        return [_gpu("MTL0", "integrated", working_set, working_set)]
    prefix = "CUDA" if backend == "cuda" else "GPU"
    gpus = [
        _gpu(f"{prefix}{index}", "discrete", size - SYSTEM_VRAM_BYTES, size)
        for index, size in enumerate(gpu_driver.vram_sizes_bytes())
    ]
    # Linux lets an integrated GPU map half of RAM.
    return gpus or [_gpu("GPU0", "integrated", ram_bytes // 2, ram_bytes // 2)]


def _gpu(name: str, kind: DeviceKind, free_bytes: int, total_bytes: int) -> Device:
    return Device(name, "", kind, usable_gpu_bytes(free_bytes, total_bytes), total_bytes)
