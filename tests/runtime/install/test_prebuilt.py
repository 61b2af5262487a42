"""Finding, fetching and assembling a prebuilt engine."""

import errno
import platform
import shutil
import socket
from types import SimpleNamespace

import pytest

from fireside.runtime.core import bindings, system
from fireside.runtime.core.errors import EngineError
from fireside.runtime.install import index, probe
from fireside.runtime.install.probe import self_test
from tests.runtime.install.conftest import EMPTY_WHEEL, in_use, libraries
from tests.support import indexes
from tests.support.indexes import PLATFORM, WHEEL, make_wheel


def test_a_driver_alone_is_enough_for_cuda(machine):
    machine.add_nvidia((8, 9), cuda=(13, 2))
    machine.publish_wheels("cu132", "cu130", "cpu")
    [download] = machine.install("cuda")
    assert "cuda-toolkit[cudart,cublas]==13.0.2" in download and "libcublas.so.12" in libraries()
    assert (libraries()["llama.dll"], libraries()["ggml-cpu.dll"]) == ("cu130", "cpu")
    assert not list(bindings.install_root().rglob("*.zip"))


@pytest.mark.parametrize(
    ("backend", "features", "engine", "cpu_library"),
    [
        ("cuda", [], "cu125", "vulkan"),
        ("cuda", ["avx512f"], "cu125", "cu125"),
        ("cpu", [], "cpu", "vulkan"),
        ("cpu", ["avx512f"], "cpu", "cpu"),
        ("vulkan", [], "vulkan", "vulkan"),
        ("rocm", [], "cpu", "vulkan"),
    ],
)
def test_windows_gets_its_runtimes_and_a_cpu_library_that_it_can_run(
    machine, backend, features, engine, cpu_library
):
    machine.run_as("windows")
    machine.add_nvidia((8, 9))
    machine.features += features
    machine.publish_wheels("cu125", "vulkan", "cpu")
    machine.install(backend)
    found = libraries()
    assert (found["llama.dll"], found["ggml-cpu.dll"]) == (engine, cpu_library)
    assert "vcomp140.dll" in found and ("cublas64_13.dll" in found) == (backend == "cuda")
    assert ("ggml-vulkan.dll" in found) == (backend == "vulkan")


def test_windows_goes_on_if_the_runtime_cannot_be_fetched(machine, monkeypatch):
    machine.run_as("windows")
    machine.publish_wheels("vulkan")
    monkeypatch.setenv("FAIL", "msvc-runtime")
    machine.install("vulkan")
    assert in_use() == "prebuilt-vulkan" and "runtime was not fetched" in str(machine.notices)


@pytest.mark.skipif(
    system.IS_MACOS or platform.machine() not in ("x86_64", "AMD64"), reason="it patches x86 code"
)
def test_a_cuda_wheel_for_another_processor_gets_a_portable_cpu_library(machine, monkeypatch):
    portable = indexes.real_files()
    native = indexes.for_another_processor(portable)
    if system.IS_WINDOWS:
        machine.run_as("windows")
    else:
        native = indexes.with_own_library_names(native, 7)
        portable = indexes.with_own_library_names(portable, 8)
    machine.add_nvidia((8, 9))
    # There is no GPU here, and the processor is what fails.
    monkeypatch.setattr(probe, "self_test", lambda folder, _: self_test(folder, "cpu"))
    machine.indexes.wheels["cu125"] = {WHEEL: make_wheel(native)}
    with pytest.raises(EngineError):
        machine.install("cuda")
    assert "died of an illegal instruction" in machine.warnings()
    machine.indexes.wheels["vulkan" if system.IS_WINDOWS else "cpu"] = {WHEEL: make_wheel(portable)}
    machine.install("cuda")
    assert in_use() == "prebuilt-cu125"


def test_the_rocm_wheel_gets_a_cpu_library_with_avx(machine):
    machine.add_rocm()
    machine.publish_wheels("rocm72", "cpu")
    machine.install("rocm")
    assert (libraries()["llama.dll"], libraries()["ggml-cpu.dll"]) == ("rocm72", "cpu")


def test_an_index_that_is_overloaded_is_not_taken_to_have_no_cpu_library(machine):
    machine.add_rocm()
    machine.publish_wheels("rocm72")
    machine.indexes.missing_status = 503
    with pytest.raises(EngineError):
        machine.install("rocm")
    assert "answers 503" in machine.warnings() and not bindings.find()


def test_a_cached_engine_gets_its_cpu_library_once_there_is_one(machine):
    machine.add_rocm()
    machine.publish_wheels("rocm72")
    machine.install("rocm")
    machine.indexes.wheels.clear()
    machine.install("rocm")
    assert libraries()["ggml-cpu.dll"] == "rocm72"
    machine.publish_wheels("rocm72", "cpu")
    machine.install("rocm")
    assert libraries()["ggml-cpu.dll"] == "cpu"
    machine.indexes.paths.clear()
    machine.install("rocm")
    assert not machine.indexes.paths


def test_a_processor_without_avx2_fetches_nothing(machine):
    machine.features = ["sse4_2", "avx"]
    machine.publish_wheels("cpu")
    with pytest.raises(EngineError):
        machine.install("cpu")
    assert "with AVX2" in machine.warnings() and not machine.indexes.paths


@pytest.fixture
def stop_download(machine, monkeypatch):
    """A machine with a CUDA wheel, and a function that makes its download raise halfway."""
    machine.add_nvidia((8, 9))
    machine.has_vulkan = True
    machine.publish_wheels("vulkan", "cpu")
    machine.indexes.wheels["cu125"] = {WHEEL: make_wheel({"llama_cpp/lib/a.dll": bytes(3 * 10**6)})}

    def stop(error):
        errors = [error]

        def progress(label, done=0, total=0):
            if done > 10**6 and errors:
                raise errors.pop()

        monkeypatch.setattr(machine, "progress", progress)

    return stop


def set_free_bytes(monkeypatch, free_bytes):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_bytes()))


def test_the_size_is_said_first_and_ctrl_c_loses_nothing(machine, stop_download):
    stop_download(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        machine.install("cuda")
    assert "(3 MB, about 500 MB more for NVIDIA's" in machine.notices[0][0]
    machine.install("cuda")
    name, offset = machine.indexes.requests[-1]
    assert name.startswith("cu125") and offset > 10**6 and in_use() == "prebuilt-cu125"
    assert "resuming at 1 MB" in str(machine.notices)


def test_ctrl_c_during_the_self_test_costs_no_second_download(machine, monkeypatch):
    machine.indexes.wheels["cpu"] = {
        WHEEL: indexes.real_wheel.__wrapped__("raise KeyboardInterrupt")
    }
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(probe, "self_test", self_test)
        machine.install("cpu")
    machine.indexes.wheels.clear()
    machine.install("cpu")
    assert in_use() == "prebuilt-cpu"


def test_a_part_of_a_wheel_that_has_been_replaced_is_not_resumed(machine, stop_download):
    stop_download(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        machine.install("cuda")
    machine.indexes.wheels["cu125"] = {WHEEL: make_wheel({"llama_cpp/lib/a.dll": "a" * 3 * 10**6})}
    machine.install("cuda")
    assert in_use() == "prebuilt-cu125" and not machine.warnings()


@pytest.mark.usefixtures("stop_download")
def test_an_engine_too_large_for_the_disk_gives_way_to_a_smaller_one(machine, monkeypatch):
    set_free_bytes(monkeypatch, lambda: 10**9)
    assert machine.install("cuda") == [] and in_use() == "prebuilt-vulkan"
    assert "it needs 1.5 GB of disk space" in machine.warnings()


def test_a_disk_that_fills_meanwhile_is_cleared_for_a_smaller_engine(
    machine, monkeypatch, stop_download
):
    def free_bytes():
        return 0 if list(bindings.install_root().glob("downloads/cu125/*.zip")) else 10**10

    set_free_bytes(monkeypatch, free_bytes)
    stop_download(OSError(errno.ENOSPC, "No space left on device"))
    machine.install("cuda")
    assert in_use() == "prebuilt-vulkan" and "No space left" in machine.warnings()


def test_a_mirror_need_not_give_sizes(machine):
    machine.publish_wheels("cpu")
    machine.indexes.gives_sizes = False
    machine.install("cpu")
    assert in_use() == "prebuilt-cpu"


def test_only_the_pinned_version_for_this_system_and_any_python_is_taken(machine):
    others = [
        f"llama_cpp_python-9.9.9-py3-none-{PLATFORM}.whl",
        f"{bindings.DIST_NAME}-py3-none-win_arm64.whl",
        f"{bindings.DIST_NAME}.tar.gz",
    ]
    machine.indexes.wheels["cpu"] = dict.fromkeys(others, EMPTY_WHEEL)
    with pytest.raises(EngineError):
        machine.install("cpu")
    assert "for this system, only for win_arm64" in machine.warnings()
    machine.indexes.wheels["cpu"][WHEEL] = EMPTY_WHEEL
    machine.install("cpu")
    assert set(machine.indexes.downloads()) == {f"cpu/{WHEEL}"}


def test_a_download_resumes_after_a_broken_connection(machine):
    machine.publish_wheels("cpu")
    machine.indexes.breaks_at = len(EMPTY_WHEEL) // 3 + 1
    machine.install("cpu")
    assert len({offset for _, offset in machine.indexes.requests}) == 3
    assert ("Fetching the engine", len(EMPTY_WHEEL), len(EMPTY_WHEEL)) in machine.steps


@pytest.mark.parametrize(
    ("wheel", "checksum", "cause"),
    [(EMPTY_WHEEL, "0" * 64, "does not match"), (b"<html>", None, "its wheel is damaged")],
    ids=["checksum", "no archive"],
)
def test_a_corrupt_download_is_reported_and_the_bindings_are_compiled(
    machine, wheel, checksum, cause
):
    machine.add_compilers("c++")
    machine.indexes.wheels["cpu"], machine.indexes.checksum = {WHEEL: wheel}, checksum
    machine.install("cpu")
    assert cause in machine.warnings() and bindings.require().name.startswith("compiled")


@pytest.mark.parametrize("algorithm", ["sha256", "sha512", "md5"])
def test_any_hash_that_the_index_gives_is_verified(machine, algorithm):
    machine.publish_wheels("cpu")
    machine.indexes.algorithm, machine.indexes.checksum = algorithm, "00"
    with pytest.raises(EngineError):
        machine.install("cpu")
    assert "does not match the index's checksum" in machine.warnings()
    machine.indexes.checksum = None
    machine.install("cpu")
    assert bindings.require().name.startswith("prebuilt")


@pytest.mark.parametrize(
    ("scheme", "listens", "cause"),
    [("http", True, "does not answer"), ("http", False, "refused"), ("ftp", False, "no http://")],
)
def test_an_index_that_cannot_be_reached_is_asked_once(
    machine, monkeypatch, scheme, listens, cause
):
    machine.add_compilers("c++")
    monkeypatch.setattr(index, "INDEX_TIMEOUT_S", 0.2)
    machine.add_nvidia((8, 9))
    machine.has_vulkan = True
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        address = f"{scheme}://me:secret@127.0.0.1:{port.getsockname()[1]}"
        monkeypatch.setenv("FIRESIDE_ENGINE_INDEX", address)
        machine.install("cuda")
    assert machine.warnings().count(cause) == 1 and "secret" not in machine.warnings()
    assert bindings.require().name.startswith("compiled-cpu")
