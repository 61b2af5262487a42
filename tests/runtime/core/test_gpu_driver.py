"""GPU drivers, on simulated machines."""

import pytest

from fireside.runtime.core import gpu_driver, hardware

VULKAN = {"usr/share/vulkan/icd.d/radeon_icd.json": "{}"}


@pytest.mark.parametrize(
    ("files", "backend"),
    [
        ({"dev/nvidiactl": "", **VULKAN}, "cuda"),
        ({"usr/lib/wsl/lib/libcuda.so.1": ""}, "cuda"),
        ({"usr/local/cuda/bin/nvcc": ""}, "cpu"),
        ({"dev/kfd": "", "opt/rocm/bin/hipcc": ""}, "rocm"),
        ({"dev/kfd": "", "sys/class/drm/renderD128/device/vendor": "0x1002", **VULKAN}, "vulkan"),
        ({"sys/class/drm/renderD128/device/vendor": "0x1af4", **VULKAN}, "cpu"),
    ],
)
def test_the_driver_picks_the_back_end(tmp_path, monkeypatch, files, backend):
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert gpu_driver.gpu_backend() == backend
