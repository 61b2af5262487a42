"""What the GPU drivers say of this machine, without loading llama.cpp."""

import platform

from fireside.runtime.core import hardware, system

# An AMD GPU with at most this much VRAM is taken to be integrated.
MAX_IGPU_VRAM_BYTES = 2 * 2**30


def gpu_backend() -> str:
    """The back end that this machine's GPU driver serves: cuda, rocm, vulkan, metal or cpu."""
    if system.IS_MACOS:
        return "metal" if platform.machine() == "arm64" else "cpu"
    nvidia = ["dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1"]
    if any((hardware.ROOT / path).exists() for path in nvidia):
        return "cuda"
    # The kernel makes /dev/kfd for any AMD GPU, whether or not ROCm is installed.
    if (hardware.ROOT / "dev/kfd").exists() and (hardware.ROOT / "opt/rocm").exists():
        return "rocm"
    return "vulkan" if has_vulkan() else "cpu"


def has_vulkan() -> bool:
    drivers = [
        *hardware.ROOT.glob("usr/share/vulkan/icd.d/*.json"),
        *hardware.ROOT.glob("etc/vulkan/icd.d/*.json"),
    ]
    # Mesa installs its drivers everywhere, and virtual machines have a display but no GPU.
    vendors = {
        hardware.read(path) for path in hardware.ROOT.glob("sys/class/drm/renderD*/device/vendor")
    }
    amd_intel_nvidia = {"0x1002", "0x8086", "0x10de"}
    return bool(drivers and vendors & amd_intel_nvidia)


def run_nvidia_smi(*arguments: str) -> str:
    import shutil

    program = shutil.which("nvidia-smi") or hardware.ROOT / "usr/lib/wsl/lib/nvidia-smi"
    return hardware.program_output(program, *arguments)


def nvidia_gpus(field: str) -> list[str]:
    """The driver's value of a field for each NVIDIA GPU."""
    return run_nvidia_smi(f"--query-gpu={field}", "--format=csv,noheader,nounits").split()


def vram_sizes_bytes() -> list[int]:
    """The memory of each NVIDIA or AMD card, by its driver. Intel's does not say."""
    if gpu_backend() == "cuda":
        return [int(size) * 2**20 for size in nvidia_gpus("memory.total") if size.isdecimal()]
    files = sorted(hardware.ROOT.glob("sys/class/drm/renderD*/device/mem_info_vram_total"))
    return [
        int(size)
        for size in map(hardware.read, files)
        if size.isdecimal() and int(size) > MAX_IGPU_VRAM_BYTES
    ]
