"""The order in which builds of the bindings are tried, and which one ends up in use."""

import os

import pytest

from fireside.runtime.core import bindings, gpu_driver
from fireside.runtime.core.errors import EngineError, InvalidRequest
from fireside.runtime.install import probe, toolchains
from fireside.runtime.placement.sizes import Device
from tests.runtime.install.conftest import in_use, small_wheel
from tests.support.indexes import WHEEL, damaged

TOO_OLD = "nvcc fatal   : Unsupported gpu architecture 'compute_120a'"


@pytest.mark.parametrize(
    ("backend", "index"),
    [("cpu", "cpu"), ("metal", "metal"), ("vulkan", "vulkan"), ("rocm", "rocm72")],
)
@pytest.mark.parametrize("compilers", [[], ["c++", "glslc", "hipcc"]])
def test_a_prebuilt_wheel_comes_first_and_needs_no_compiler(machine, backend, index, compilers):
    machine.add_compilers(*compilers)
    machine.add_rocm()
    machine.publish_wheels("cpu", index)
    assert machine.install(backend) == [] and in_use() == f"prebuilt-{index}"
    assert not machine.warnings()


def test_a_compiled_build_stays_selected_until_a_prebuilt_one_is_requested(machine):
    machine.add_compilers("c++")
    machine.publish_wheels("cpu")
    assert len(machine.install("cpu", "compiled")) == 1
    assert machine.install("cpu") == [] and in_use() == "compiled-cpu"
    assert not machine.indexes.paths
    for _ in range(2):
        assert machine.install("cpu", "prebuilt") == [] and in_use() == "prebuilt-cpu"
    assert len(machine.indexes.paths) == 3


def test_cmake_args_make_compiling_the_default(machine, monkeypatch):
    machine.add_compilers("c++")
    machine.publish_wheels("cpu")
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_BLAS=ON")
    machine.install("cpu")
    assert in_use() == "compiled-cpu"


def test_an_nvcc_too_old_for_the_card_falls_back_to_the_prebuilt_wheel(machine, monkeypatch):
    machine.add_compilers("c++", "nvcc")
    machine.add_nvidia((12, 0))
    machine.publish_wheels("cu125", "cpu")
    monkeypatch.setenv("FAIL", "GGML_CUDA")
    monkeypatch.setenv("OUTPUT", TOO_OLD)
    machine.install("cuda", "compiled")
    assert in_use() == "prebuilt-cu125" and "Unsupported gpu architecture" in machine.warnings()


def test_gpus_come_before_the_cpu_and_downloads_before_compiles(machine):
    machine.add_compilers("c++", "nvcc", "glslc")
    machine.add_nvidia((8, 6))
    machine.publish_wheels("cu125", "vulkan", "cpu")
    machine.has_vulkan = True
    order = ["prebuilt-cu125", "prebuilt-vulkan", "compiled-cuda", "compiled-vulkan"]
    for count, expected in enumerate([*order, "prebuilt-cpu"]):
        assert "no engine works on this machine's GPU" not in machine.warnings()
        machine.failing = tuple(order[:count])
        machine.install("cuda", "prebuilt")
        assert in_use() == expected
    assert "no engine works on this machine's GPU" in machine.warnings()


def test_a_build_that_fails_its_self_test_is_not_kept_and_replaces_nothing(machine):
    machine.add_compilers("c++")
    machine.publish_wheels("cpu")
    machine.install("cpu")
    machine.failing = ("compiled",)
    with pytest.raises(
        EngineError, match="compiled cpu engine cannot be used: it fails its self-test"
    ):
        machine.install("cpu", "compiled")
    assert in_use() == "prebuilt-cpu" and not list(bindings.install_root().glob("compiled-*"))


def test_a_variant_with_no_wheel_gives_way_to_the_next(machine):
    machine.add_nvidia((8, 9), cuda=(13, 0))
    machine.publish_wheels("cu123", "cu122", "cpu")
    machine.install("cuda")
    assert in_use() == "prebuilt-cu123" and machine.warnings().count("cannot be used") == 1


def test_no_second_cuda_wheel_is_fetched_after_one_has_failed(machine):
    machine.add_nvidia((8, 9), cuda=(13, 0))
    machine.publish_wheels("cu130", "cu125", "vulkan", "cpu")
    machine.has_vulkan, machine.failing = True, ("prebuilt-cu",)
    machine.install("cuda")
    assert in_use() == "prebuilt-vulkan" and "cu125" not in machine.fetched_indexes()


@pytest.mark.parametrize("fault", ["toolkit", "damaged"])
def test_a_fault_of_one_cuda_wheel_leaves_the_next(machine, monkeypatch, fault):
    machine.add_nvidia((8, 9), cuda=(13, 0))
    machine.publish_wheels("cu130", "cu125", "cpu")
    if fault == "toolkit":
        monkeypatch.setenv("FAIL", "==13.0.2")
    else:
        machine.indexes.wheels["cu130"] = {WHEEL: b"<html>"}
    machine.install("cuda")
    assert in_use() == "prebuilt-cu125"


@pytest.mark.parametrize(
    ("description", "kind", "compilers", "expected"),
    [
        ("Intel UHD", "integrated", ["c++", "nvcc"], "compiled-cuda"),
        ("Intel UHD", "integrated", [], "prebuilt-vulkan"),
        ("NVIDIA GB10", "integrated", ["c++", "nvcc"], "prebuilt-vulkan"),
        ("A card", "discrete", ["c++", "nvcc"], "prebuilt-vulkan"),
    ],
)
def test_vulkan_without_the_card_comes_after_a_compile_and_with_a_warning(
    machine, monkeypatch, description, kind, compilers, expected
):
    machine.add_compilers(*compilers)
    machine.add_nvidia((5, 2))
    machine.has_vulkan = True
    machine.publish_wheels("vulkan")
    report = probe.BindingsReport([Device("GPU0", description, kind, 0)], True, "")
    monkeypatch.setattr(probe, "report", lambda *_: report)
    machine.install("cuda")
    assert in_use() == expected
    assert ("NVIDIA card, so it is unused" in machine.warnings()) == (not compilers)


def test_a_c_library_too_old_for_the_cuda_wheels_gets_vulkan_and_no_compile(machine):
    machine.add_compilers("c++", "nvcc")
    machine.add_nvidia((9, 0))
    machine.has_vulkan = True
    machine.publish_wheels("vulkan")
    too_new = f"{bindings.DIST_NAME}-py3-none-manylinux_2_999_x86_64.whl"
    machine.indexes.wheels |= {index: {too_new: b""} for index in ("cu125", "cu124", "cu118")}
    assert machine.install("cuda") == [] and machine.fetched_indexes() == ["vulkan"]
    assert "only for manylinux_2_999" in machine.warnings()


@pytest.mark.parametrize(
    ("add_gpu", "cause"),
    [
        (lambda machine: machine.add_nvidia((5, 2)), "a GPU has 5.2"),
        (lambda machine: machine.add_nvidia((7, 5), cuda=(10, 2)), "too old"),
        (lambda machine: machine.add_rocm("6.4.1"), "needs ROCm 7, and this is 6.4"),
        (lambda machine: machine.add_rocm(target=100301), "gfx1031"),
    ],
)
def test_a_wheel_that_cannot_run_on_the_gpu_is_not_fetched(machine, add_gpu, cause):
    add_gpu(machine)
    machine.has_vulkan = True
    machine.publish_wheels("cu125", "cu118", "rocm72", "vulkan", "cpu")
    assert machine.install(toolchains.choose_backend(None)) == []
    assert machine.fetched_indexes() == ["vulkan"] and cause in machine.warnings()


def test_a_driver_that_does_not_answer_is_named(machine):
    machine.driver = gpu_driver.NvidiaDriver(failure="Driver/library version mismatch")
    machine.publish_wheels("cpu")
    machine.install(toolchains.choose_backend(None))
    assert "version mismatch); restart" in machine.warnings()


def test_a_damaged_metal_wheel_gives_way_to_the_cpu_wheel_on_metal(machine, monkeypatch):
    machine.run_as("macos")
    machine.publish_wheels("cpu")
    machine.indexes.wheels["metal"] = {WHEEL: damaged(small_wheel("metal"))}
    tested = []
    monkeypatch.setattr(probe, "self_test", lambda _, backend: tested.append(backend))
    assert machine.install("metal") == [] and in_use() == "prebuilt-cpu" and tested == ["metal"]
    assert "damaged" in machine.warnings() and "no engine works" not in machine.warnings()


def test_a_mac_without_xcodes_tools_compiles_nothing(machine):
    machine.run_as("macos")
    machine.add_compilers("c++")
    machine.add_program("xcode-select", "exit 2")
    with pytest.raises(EngineError, match="it needs Xcode's command line tools"):
        machine.install("metal")
    machine.add_program("xcode-select", "echo /Library/Developer/CommandLineTools")
    assert machine.install("metal") and in_use() == "compiled-metal"


def test_windows_is_never_told_to_compile(machine, monkeypatch):
    machine.run_as("windows")
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_BLAS=ON")
    with pytest.raises(EngineError, match="its index answers 404") as failure:
        machine.install("vulkan")
    assert "compil" not in f"{failure.value} {machine.warnings()}"
    machine.features.append("avx512f")
    assert not probe.BindingsReport([], False, "AVX2 = 1").missing_cpu_features()


def test_a_build_that_cannot_be_deleted_is_replaced_beside_itself(machine, monkeypatch):
    machine.publish_wheels("cpu")
    machine.install("cpu")
    old = bindings.require()
    library = old / "llama_cpp/lib/llama.dll"

    def fail_old(folder, _):
        if folder == old:
            raise EngineError("it is damaged")

    def unlink_unless_loaded(path, *, dir_fd=None, unlink=os.unlink):
        if os.path.samestat(os.stat(path, dir_fd=dir_fd), library.stat()):
            raise PermissionError
        unlink(path, dir_fd=dir_fd)

    monkeypatch.setattr(probe, "self_test", fail_old)
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", unlink_unless_loaded)
        machine.install("cpu")
    assert library.exists() and bindings.require() != old
    machine.indexes.wheels.clear()
    machine.install("cpu")


def test_with_no_index_and_no_compiler_both_are_named(machine):
    with pytest.raises(EngineError, match=r"it needs a C\+\+ compiler"):
        machine.install("cpu")
    assert "its index answers 404" in machine.warnings() and bindings.find() is None


def test_the_backend_comes_from_the_flag_then_the_variable_then_the_driver(monkeypatch):
    monkeypatch.setattr(gpu_driver, "gpu_backend", lambda: "cuda")
    monkeypatch.delenv("FIRESIDE_BACKEND", raising=False)
    assert toolchains.choose_backend(None) == "cuda"
    monkeypatch.setenv("FIRESIDE_BACKEND", "Vulkan")
    assert (toolchains.choose_backend(None), toolchains.choose_backend("cpu")) == ("vulkan", "cpu")
    with pytest.raises(InvalidRequest, match="cuda, rocm"):
        toolchains.choose_backend("opencl")
