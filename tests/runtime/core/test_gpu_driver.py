"""GPU drivers, on simulated machines."""

import os
import subprocess
import sys

import pytest

from fireside.runtime.core import gpu_driver, hardware, system

VULKAN = {"usr/share/vulkan/icd.d/radeon_icd.json": "{}"}
NVIDIA_CARD = {"proc/bus/pci/devices": "0000\t80861237\t0\n0100\t10de2684\t10"}
NODES = "sys/class/kfd/kfd/topology/nodes"
# Stands in for the library of NVIDIA's driver. Of its GPUs, the second is another user's, and
# the third has no memory of its own.
NVML = """
#include <stdlib.h>
int nvmlInitWithFlags(unsigned flags) { return atoi(getenv("NVML_STATUS")); }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 12080; return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) {
    *gpu = index + 1;
    return index == 1 ? 4 : 0;
}
int nvmlDeviceGetMemoryInfo(long gpu, long long *total) {
    *total = 24LL << 30;
    return gpu == 3 ? 3 : 0;
}
int nvmlDeviceGetCudaComputeCapability(long gpu, int *major, int *minor) {
    *major = gpu == 1 ? 8 : 12;
    *minor = 1;
    return 0;
}
"""
linux_only = pytest.mark.skipif(not system.IS_LINUX, reason="it simulates Linux's files")


@pytest.fixture
def add_files(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    monkeypatch.setattr(gpu_driver, "nvidia", gpu_driver.NvidiaDriver)
    monkeypatch.delenv("HSA_OVERRIDE_GFX_VERSION", raising=False)

    def add(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return add


@linux_only
@pytest.mark.parametrize(
    ("files", "backend"),
    [
        ({"dev/nvidiactl": "", **VULKAN}, "cuda"),
        ({"usr/local/cuda/bin/nvcc": ""}, "cpu"),
        ({"dev/kfd": "", "opt/rocm/bin/hipcc": ""}, "rocm"),
        ({"dev/kfd": "", "sys/class/drm/renderD128/device/vendor": "0x1002", **VULKAN}, "vulkan"),
        ({"sys/class/drm/renderD128/device/vendor": "0x8086", **VULKAN}, "vulkan"),
        ({"sys/class/drm/renderD128/device/vendor": "0x1af4", **VULKAN}, "cpu"),
        ({"etc/vulkan/icd.d/nvidia_icd.json": "", **NVIDIA_CARD}, "vulkan"),
        (VULKAN | NVIDIA_CARD, "cpu"),
    ],
)
def test_the_driver_picks_the_back_end(add_files, files, backend):
    add_files(files)
    assert gpu_driver.gpu_backend() == backend


@linux_only
@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (0, f"cuda (12, 8) [(8, 1), (12, 1)] [{24 * 2**30}] "),
        (18, "cpu None [] [] RM has detected an NVML/RM version mismatch."),
    ],
)
def test_nvidias_library_is_asked_with_no_nvidia_smi_and_no_device_file(
    add_files, tmp_path, status, expected
):
    add_files(NVIDIA_CARD)
    compile_nvml = ["c++", "-xc", "-shared", "-fPIC", "-o", tmp_path / "libnvidia-ml.so.1", "-"]
    subprocess.run(compile_nvml, input=NVML, text=True, check=True)
    code = f"""
from fireside.runtime.core.gpu_driver import *
hardware.ROOT = Path({str(tmp_path)!r})
version, gpus, failure = nvidia()
print(gpu_backend(), version, [gpu.capability for gpu in gpus], vram_sizes_bytes(), failure)
"""
    variables = {"LD_LIBRARY_PATH": str(tmp_path), "NVML_STATUS": str(status), "PATH": ""}
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables)
    assert output.decode() == f"{expected}\n"


@linux_only
def test_a_machines_signature_asks_no_driver_and_outlasts_its_device_files(add_files, monkeypatch):
    monkeypatch.delattr(gpu_driver, "nvidia")
    without_gpu = gpu_driver.signature()
    add_files({"usr/lib64/libcuda.so.1": "", "etc/vulkan/icd.d/nvidia_icd.json": "", **NVIDIA_CARD})
    after_boot = gpu_driver.signature()
    add_files({"dev/nvidiactl": "", "sys/class/drm/renderD128/device/vendor": "0x10de"})
    assert gpu_driver.signature() == after_boot != without_gpu


def test_the_largest_amd_gpu_names_the_target_unless_the_user_does(add_files, monkeypatch):
    nodes = [(0, 0), (4, 100306), (416, 90010)]
    for index, (simds, version) in enumerate(nodes):
        text = f"simd_count {simds}\ngfx_target_version {version}"
        add_files({f"{NODES}/{index}/properties": text})
    assert gpu_driver.amd_target() == "gfx90a"
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "10.3.0")
    assert gpu_driver.amd_target() == "gfx1030"


@pytest.mark.windows
def test_windows_lists_its_gpus_in_the_registry(tmp_path, monkeypatch):
    import winreg

    size = "HardwareInformation.qwMemorySize"
    subkeys = {
        "0000": {"MatchingDeviceId": r"PCI\VEN_8086&DEV_46A6"},
        "0001": {"MatchingDeviceId": r"pci\ven_1002&dev_744c", size: 24 * 2**30},
        "0002": {"MatchingDeviceId": r"PCI\VEN_8086&DEV_E20B", size: (2**33).to_bytes(8, "little")},
        "0003": {"MatchingDeviceId": r"Root\BasicDisplay", size: 2**35},
        "Configuration": {},
    }
    types = {str: winreg.REG_SZ, int: winreg.REG_QWORD, bytes: winreg.REG_BINARY}
    root, path = winreg.HKEY_CURRENT_USER, rf"Software\fireside-test-{os.getpid()}"
    for subkey, values in subkeys.items():
        with winreg.CreateKey(root, rf"{path}\{subkey}") as key:
            for name, value in values.items():
                winreg.SetValueEx(key, name, 0, types[type(value)], value)
    monkeypatch.setattr(winreg, "HKEY_LOCAL_MACHINE", root)
    monkeypatch.setattr(gpu_driver, "DISPLAY_CLASS_KEY", path)
    monkeypatch.setattr(gpu_driver, "nvidia", gpu_driver.NvidiaDriver)
    monkeypatch.setenv("SYSTEMROOT", str(tmp_path))
    try:
        assert gpu_driver.vram_sizes_bytes() == [24 * 2**30, 2**33]
        assert gpu_driver.gpu_backend() == "cpu"
        (tmp_path / "System32").mkdir()
        (tmp_path / "System32/vulkan-1.dll").touch()
        assert gpu_driver.gpu_backend() == "vulkan"
    finally:
        for each in [*(rf"{path}\{subkey}" for subkey in subkeys), path]:
            winreg.DeleteKey(root, each)
