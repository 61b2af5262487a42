"""This machine's memory as it would be with nothing else running, read without the engine."""

import platform
from typing import NamedTuple

from fireside.runtime.core import hardware
from fireside.runtime.placement.sizes import Device, Kind, Ram, room_of

GIB = 2**30
# What the system and a desktop keep of the RAM, and of a discrete GPU.
RAM_KEPT, GPU_KEPT = 0.1, GIB // 2


class Machine(NamedTuple):
    gpus: list[Device]
    ram: Ram
    # As in `Weights`: whether our kernels copy the weights that run on its CPU.
    packs: bool = False


def this_machine() -> Machine:
    total, backend = hardware.total_memory(), hardware.gpu_backend()
    packs = backend != "metal" and (platform.system(), platform.machine()) == ("Linux", "x86_64")
    return Machine(_gpus(backend, total), Ram(int(total * (1 - RAM_KEPT)), total), packs)


def _gpus(backend: str, total: int) -> list[Device]:
    if backend == "cpu":
        return []
    if backend == "metal":
        # Metal's recommended working set.
        offered = total * 2 // 3 if total <= 32 * GIB else total * 3 // 4
        return [_gpu("MTL0", "integrated", offered, offered)]
    sizes = hardware.discrete_gpu_sizes()
    name = "CUDA" if backend == "cuda" else "GPU"
    gpus = [_gpu(f"{name}{n}", "discrete", size - GPU_KEPT, size) for n, size in enumerate(sizes)]
    # Linux lets an integrated GPU map half of the memory.
    return gpus or [_gpu("GPU0", "integrated", total // 2, total // 2)]


def _gpu(name: str, kind: Kind, free: int, total: int) -> Device:
    return Device(name, "", kind, room_of(free, total), total)
