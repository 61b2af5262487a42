"""The order in which builds of the bindings are tried, and which one ends up in use."""

import pytest

from fireside.runtime.core import bindings, gpu_driver
from fireside.runtime.core.errors import EngineError, InvalidRequest
from fireside.runtime.install import toolchains

TOO_OLD = "nvcc fatal   : Unsupported gpu architecture 'compute_120a'"


def in_use():
    """Name the selected build, such as `prebuilt-cpu`."""
    return "-".join(bindings.require().name.split("-")[:2])


@pytest.mark.parametrize(
    ("backend", "index"),
    [("cpu", "cpu"), ("metal", "metal"), ("vulkan", "vulkan"), ("rocm", "rocm72")],
)
@pytest.mark.parametrize("compilers", [[], ["c++", "glslc", "hipcc"]])
def test_a_prebuilt_wheel_comes_first_and_needs_no_compiler(machine, backend, index, compilers):
    machine.add_compilers(*compilers)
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
    assert len(machine.indexes.downloads()) == 1


def test_cmake_args_make_compiling_the_default(machine, monkeypatch):
    machine.add_compilers("c++")
    machine.publish_wheels("cpu")
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_BLAS=ON")
    machine.install("cpu")
    assert in_use() == "compiled-cpu"


def test_an_nvcc_too_old_for_the_card_falls_back_to_the_prebuilt_wheel(machine, monkeypatch):
    machine.add_compilers("c++", "nvcc")
    machine.add_gpu("12.0")
    machine.publish_wheels("cu125", "cpu")
    monkeypatch.setenv("FAIL", "GGML_CUDA")
    monkeypatch.setenv("OUTPUT", TOO_OLD)
    machine.install("cuda", "compiled")
    assert in_use() == "prebuilt-cu125" and "Unsupported gpu architecture" in machine.warnings()


def test_every_gpu_build_is_tried_before_the_cpu(machine, monkeypatch):
    machine.add_compilers("c++", "nvcc", "glslc")
    machine.add_gpu("8.6")
    machine.publish_wheels("cu125", "vulkan", "cpu")
    monkeypatch.setattr(gpu_driver, "has_vulkan", lambda: True)
    order = ["prebuilt-cu125", "compiled-cuda", "prebuilt-vulkan", "compiled-vulkan"]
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
