"""Which CUDA wheels suit a driver and its GPUs."""

import pytest

from fireside.runtime.core.errors import EngineError
from fireside.runtime.install import variants

CUDA_12 = "cu125 cu124 cu123 cu122 cu121"


@pytest.mark.parametrize(
    ("system", "driver", "gpus", "indexes"),
    [
        ("linux", (13, 4), [(8, 9)], f"cu130 {CUDA_12} cu118 cu132"),
        ("linux", (13, 0), [(8, 6), (6, 1)], f"{CUDA_12} cu118"),
        ("linux", (12, 2), [(9, 0)], "cu122 cu121 cu125 cu124 cu123"),
        ("linux", (11, 4), [(7, 5)], "cu118"),
        ("windows", (12, 2), [(8, 6)], "cu118 cu125 cu124"),
        ("windows", (13, 1), [(12, 0)], "cu130 cu125 cu124 cu132"),
    ],
)
def test_the_wheels_that_can_run_come_best_first(machine, system, driver, gpus, indexes):
    machine.run_as(system)
    machine.add_nvidia(*gpus, cuda=driver)
    assert [each.name for each in variants.for_backend("cuda")] == indexes.split()


@pytest.mark.parametrize(("gpu", "toolkit"), [((9, 0), "12.5.1"), ((12, 0), "12.8.1")])
def test_cublas_is_new_enough_for_the_gpu(machine, gpu, toolkit):
    machine.add_nvidia(gpu, cuda=(12, 9))
    assert variants.for_backend("cuda")[0].cuda_toolkit == toolkit


def test_a_gpu_without_nvml_gets_the_wheel_that_suits_most(machine):
    with pytest.raises(EngineError, match="needs an NVIDIA GPU"):
        variants.for_backend("cuda")
    machine.add_files({"dev/nvidiactl": ""})
    assert variants.for_backend("cuda")[0] == ("cu125", "cpu", "12.8.1")


def test_an_old_card_that_the_user_hides_does_not_count(machine, monkeypatch):
    machine.add_nvidia((5, 2), (8, 6))
    with pytest.raises(EngineError, match=r"a GPU has 5\.2"):
        variants.for_backend("cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert variants.for_backend("cuda")[0].name == "cu125"
