"""Finding and fetching a prebuilt wheel."""

import socket

import pytest

from fireside.runtime.core import bindings, gpu_driver
from fireside.runtime.core.errors import EngineError
from fireside.runtime.install import prebuilt
from tests.runtime.install.conftest import EMPTY_WHEEL
from tests.support.indexes import PLATFORM, WHEEL, make_wheel


@pytest.mark.parametrize(
    ("banner", "capability", "index"),
    [
        ("CUDA Version: 13.0", "8.9", "cu130"),
        ("CUDA Version: 13.0", "6.1", "cu125"),
        ("KMD Version: 615.71.09  CUDA UMD Version: 13.4", "12.0", "cu132"),
    ],
)
def test_a_driver_alone_is_enough_for_cuda(machine, banner, capability, index):
    machine.add_gpu(capability, banner)
    # auditwheel may move a library out of the package.
    files = {"llama_cpp/lib/libllama.so": "", "llama_cpp_python.libs/libggml-cuda-1a.so": ""}
    machine.indexes.wheels[index] = {WHEEL: make_wheel(files)}
    [libraries] = machine.install("cuda")
    assert f"cuda-toolkit[cudart,cublas]=={index[2:4]}.*" in libraries
    for name in files:
        assert (bindings.require() / name).with_name("libcublas.so.12").exists()


def test_only_the_pinned_version_for_this_system_and_any_python_is_taken(machine):
    others = [
        f"llama_cpp_python-9.9.9-py3-none-{PLATFORM}.whl",
        f"{bindings.DIST_NAME}-py3-none-win_amd64.whl",
        f"{bindings.DIST_NAME}.tar.gz",
    ]
    machine.indexes.wheels["cpu"] = dict.fromkeys(others, EMPTY_WHEEL)
    with pytest.raises(EngineError):
        machine.install("cpu")
    assert "for this system, only for win_amd64" in machine.warnings()
    machine.indexes.wheels["cpu"][WHEEL] = EMPTY_WHEEL
    machine.install("cpu")
    assert machine.indexes.downloads() == [f"cpu/{WHEEL}"]


def test_a_download_resumes_after_a_broken_connection(machine):
    machine.publish_wheels("cpu")
    machine.indexes.breaks_at = len(EMPTY_WHEEL) // 3 + 1
    machine.install("cpu")
    assert len(machine.indexes.downloads()) == 3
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
    monkeypatch.setattr(prebuilt, "INDEX_TIMEOUT_S", 0.2)
    monkeypatch.setattr(gpu_driver, "has_vulkan", lambda: True)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        address = f"{scheme}://me:secret@127.0.0.1:{port.getsockname()[1]}"
        monkeypatch.setenv("FIRESIDE_ENGINE_INDEX", address)
        machine.install("cuda")
    assert machine.warnings().count(cause) == 1 and "secret" not in machine.warnings()
    assert bindings.require().name.startswith("compiled-cpu")
