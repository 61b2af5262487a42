"""What the GPU drivers say of this machine, without loading llama.cpp."""

import contextlib
import os
import platform
import re
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fireside.runtime.core import hardware, system

# PCI vendor ids.
AMD, INTEL, NVIDIA = "1002", "8086", "10de"
# An AMD or Intel GPU with at most this much VRAM is taken to be integrated.
MAX_IGPU_VRAM_BYTES = 2 * 2**30
# The registry's key for the device class "Display adapters".
DISPLAY_CLASS_KEY = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"

# A major and a minor version.
Version = tuple[int, int]


class Adapter(NamedTuple):
    """A GPU as the operating system lists it. `vram_bytes` is 0 if its driver does not say."""

    vendor: str
    vram_bytes: int


class NvidiaGpu(NamedTuple):
    capability: Version
    vram_bytes: int


class NvidiaDriver(NamedTuple):
    # The newest CUDA that it runs.
    cuda_version: Version | None = None
    gpus: tuple[NvidiaGpu, ...] = ()
    # Why an installed driver does not answer for this machine's card.
    failure: str = ""


def gpu_backend() -> str:
    """The back end that this machine's GPU driver serves: cuda, rocm, vulkan, metal or cpu."""
    if system.IS_MACOS:
        return "metal" if platform.machine() == "arm64" else "cpu"
    if has_cuda():
        return "cuda"
    if has_rocm():
        return "rocm"
    return "vulkan" if has_vulkan() else "cpu"


def signature() -> list[bool]:
    """Tell machines with different kinds of GPU apart, quickly and alike on every boot.

    No driver is loaded, and no device file counts that a driver makes on first use.
    """
    if system.IS_WINDOWS:
        return [(_system32() / "nvcuda.dll").exists(), has_vulkan()]
    folders = ["lib", "lib64", "lib/wsl/lib", f"lib/{platform.machine()}-linux-gnu"]
    has_libcuda = any((hardware.ROOT / "usr" / each / "libcuda.so.1").exists() for each in folders)
    return [has_libcuda, _has_nvidia_card(), has_rocm(), has_vulkan()]


def has_cuda() -> bool:
    driver = nvidia()
    if driver.cuda_version or driver.failure:
        return bool(driver.gpus)
    # A container may be given the GPU without NVML.
    return (hardware.ROOT / "dev/nvidiactl").exists()


def has_rocm() -> bool:
    # The kernel makes /dev/kfd for any AMD GPU, whether or not ROCm is installed.
    return (hardware.ROOT / "dev/kfd").exists() and (hardware.ROOT / "opt/rocm").exists()


def has_vulkan() -> bool:
    # Drivers are installed everywhere, and virtual machines have a display but no GPU.
    has_gpu = any(adapter.vendor in (AMD, INTEL, NVIDIA) for adapter in adapters())
    if system.IS_WINDOWS:
        return has_gpu and (_system32() / "vulkan-1.dll").exists()
    folders = [hardware.ROOT / prefix / "vulkan/icd.d" for prefix in ("usr/share", "etc")]
    drivers = [path.name for folder in folders for path in folder.glob("*.json")]
    # NVIDIA's own driver needs no render node, and a server seldom has one for it.
    if any(name.startswith("nvidia") for name in drivers) and _has_nvidia_card():
        return True
    return has_gpu and bool(drivers)


def vram_sizes_bytes() -> list[int]:
    """The memory of each discrete card, by its driver. Intel's for Linux does not say."""
    if has_cuda():
        return [gpu.vram_bytes for gpu in nvidia().gpus if gpu.vram_bytes]
    return [each.vram_bytes for each in adapters() if each.vram_bytes > MAX_IGPU_VRAM_BYTES]


@cache
def nvidia() -> NvidiaDriver:
    """Ask NVML, the library of NVIDIA's driver, which also makes any missing device files."""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion(), 1000)
            gpus = []
            for index in range(pynvml.nvmlDeviceGetCount()):
                # A cluster may list GPUs that belong to other jobs.
                with contextlib.suppress(pynvml.NVMLError_NoPermission):
                    gpus.append(_nvidia_gpu(pynvml.nvmlDeviceGetHandleByIndex(index)))
            return NvidiaDriver((major, rest // 10), tuple(gpus))
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError_LibraryNotFound:
        return NvidiaDriver()
    except pynvml.NVMLError as error:
        return NvidiaDriver(failure=str(error) if _has_nvidia_card() else "")


def _nvidia_gpu(handle: object) -> NvidiaGpu:
    import pynvml

    vram_bytes = 0
    # A GPU that shares the RAM has no figure, and one that is split into instances withholds it.
    with contextlib.suppress(pynvml.NVMLError):
        vram_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    return NvidiaGpu(pynvml.nvmlDeviceGetCudaComputeCapability(handle), vram_bytes)


def rocm_version() -> Version | None:
    found = re.match(r"(\d+)\.(\d+)", hardware.read(hardware.ROOT / "opt/rocm/.info/version"))
    return (int(found[1]), int(found[2])) if found else None


def amd_target() -> str | None:
    """The architecture that ROCm sees in the largest AMD GPU, such as gfx1100."""
    if override := re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", os.getenv("HSA_OVERRIDE_GFX_VERSION", "")):
        return "gfx{}{:x}{:x}".format(*map(int, override.groups()))
    gpus = []
    for path in hardware.ROOT.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        node = dict(re.findall(r"(\w+) (\d+)", hardware.read(path)))
        # The CPU is a node too, with version 0.
        if version := int(node.get("gfx_target_version", 0)):
            name = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
            gpus.append((int(node.get("simd_count", 0)), name))
    return max(gpus)[1] if gpus else None


def adapters() -> list[Adapter]:
    if system.IS_WINDOWS:
        return _registry_adapters()
    found = []
    for device in sorted(hardware.ROOT.glob("sys/class/drm/renderD*/device")):
        vendor, size = (hardware.read(device / name) for name in ("vendor", "mem_info_vram_total"))
        found.append(Adapter(vendor.removeprefix("0x"), int(size) if size.isdecimal() else 0))
    return found


def _registry_adapters() -> list[Adapter]:
    """List the PCI display adapters. WMI is far slower, and reports at most 4 GB."""
    found: list[Adapter] = []
    if sys.platform == "win32":
        import winreg

        with (
            contextlib.suppress(FileNotFoundError),
            winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, DISPLAY_CLASS_KEY) as parent,
        ):
            for index in range(winreg.QueryInfoKey(parent)[0]):
                # Some subkeys are no adapters, and one of them is closed to users.
                with (
                    contextlib.suppress(OSError),
                    winreg.OpenKey(parent, winreg.EnumKey(parent, index)) as key,
                ):
                    device_id, size = winreg.QueryValueEx(key, "MatchingDeviceId")[0], 0
                    with contextlib.suppress(FileNotFoundError):
                        size = winreg.QueryValueEx(key, "HardwareInformation.qwMemorySize")[0] or 0
                    # Some drivers store the number as binary data.
                    size = int.from_bytes(size, "little") if isinstance(size, bytes) else size
                    if vendor := re.match(r"pci\\ven_(\w{4})", device_id.lower()):
                        found.append(Adapter(vendor[1], size))
    return found


def _has_nvidia_card() -> bool:
    if system.IS_WINDOWS:
        return any(adapter.vendor == NVIDIA for adapter in adapters())
    # Each line starts with a device's address, a tab, and its vendor's id.
    devices = hardware.read(hardware.ROOT / "proc/bus/pci/devices")
    return bool(re.search(rf"^\w+\t{NVIDIA}", devices, re.MULTILINE))


def _system32() -> Path:
    return Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32")
