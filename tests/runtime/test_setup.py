"""`fireside setup`, with stand-ins for pip and the compilers, so that nothing is compiled."""

import json
import shlex
from types import SimpleNamespace

import pytest

from fireside.runtime import setup
from fireside.runtime.errors import EngineError, InvalidRequest

# Records each call, and fails if the call holds the word in FAIL.
PIP = """
import json, os, pathlib, sys
call = [*sys.argv[1:], os.environ.get("CMAKE_ARGS", "")]
print(json.dumps(call), file=open(os.environ["CALLS"], "a"))
if os.environ["FAIL"] in " ".join(call):
    sys.exit("it broke")
for option in {"--wheel-dir", "--dest"} & set(call):
    print("  [1/4] Building\\n  [ 50%] Linking")
    folder = pathlib.Path(call[call.index(option) + 1])
    folder.mkdir()
    (folder / "engine.whl").touch()
if "--target" in call:
    folder = pathlib.Path(call[call.index("--target") + 1], "nvidia/cublas/lib")
    folder.mkdir(parents=True)
    (folder / "libcublas.so.12").touch()
"""


class Machine:
    def __init__(self, folder, monkeypatch):
        self.folder, self.notices, self.percents = folder, [], []
        (folder / "pip.py").write_text(PIP)
        monkeypatch.setenv("PYTHONPATH", str(folder))
        monkeypatch.setenv("CALLS", str(folder / "calls"))
        monkeypatch.setenv("FAIL", "nothing at all")
        monkeypatch.delenv("CMAKE_ARGS", raising=False)
        monkeypatch.setattr(setup, "_search_path", lambda: str(folder))
        self.libraries = folder / "llama_cpp/lib"
        self.libraries.mkdir(parents=True)
        monkeypatch.setattr(setup, "sysconfig", SimpleNamespace(get_path=lambda _: folder))
        monkeypatch.setattr(setup, "probe", lambda: setup.Engine([], True, ""))

    def has(self, *compilers):
        for compiler in compilers:
            self.program(compiler, "echo version 1")

    def has_gpu(self, capability, banner=""):
        self.program("nvidia-smi", f'[ $# = 0 ] && echo "| {banner} |" || echo {capability}')

    def program(self, name, script):
        (self.folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / name).chmod(0o755)

    def install(self, backend, prebuilt=False):
        """The calls that pip gets."""
        (self.folder / "calls").write_text("")
        setup.Installer(self.notices.append, self.percents.append).install(backend, prebuilt)
        return [json.loads(line) for line in (self.folder / "calls").read_text().splitlines()]


@pytest.fixture
def machine(home, tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def verbs(calls):
    return [call[0] for call in calls]


def test_the_pinned_engine_is_compiled_for_this_processor_with_rpc(machine):
    machine.has("c++", "nvcc")
    build, install = machine.install("cuda")
    assert "llama-cpp-python==0.3.38" in build
    assert {"-DGGML_CUDA=ON", "-DGGML_RPC=ON", "-DGGML_NATIVE=ON"} < set(shlex.split(build[-1]))
    assert install[0] == "install" and install[-2].endswith("engine.whl")
    assert machine.percents == [25, 50]


def test_a_build_is_cached_by_its_flags(machine, monkeypatch):
    machine.has("c++", "glslc")
    machine.install("cpu")
    assert verbs(machine.install("vulkan")) == ["wheel", "install"]
    assert verbs(machine.install("cpu")) == ["install"]
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_OPENMP=OFF")
    assert "-DGGML_OPENMP=OFF" in machine.install("cpu")[0][-1]


def test_a_cuda_build_is_not_reused_for_another_gpu_or_toolkit(machine):
    machine.has("c++", "nvcc")
    machine.has_gpu("8.6")
    machine.install("cuda")
    assert verbs(machine.install("cuda")) == ["install"]
    machine.has_gpu("12.0")
    assert verbs(machine.install("cuda")) == ["wheel", "install"]
    machine.program("nvcc", "echo version 2")
    assert verbs(machine.install("cuda")) == ["wheel", "install"]


def test_a_prebuilt_wheel_is_taken_without_the_toolchain_or_on_request(machine):
    machine.has("c++")
    for backend, prebuilt, index in [("rocm", False, "rocm72"), ("cpu", True, "cpu")]:
        fetch, _ = machine.install(backend, prebuilt)
        assert fetch[0] == "download" and f"{setup.PREBUILT}/{index}" in fetch
    assert not any(notice.warning for notice in machine.notices)


@pytest.mark.parametrize(
    ("banner", "capability", "wheel"),
    [
        ("CUDA Version: 13.0", "8.9", "cu130"),
        ("CUDA Version: 13.0", "6.1", "cu125"),
        ("KMD Version: 615.71.09  CUDA UMD Version: 13.4", "12.0", "cu132"),
    ],
)
def test_a_driver_alone_is_enough_for_cuda(machine, banner, capability, wheel):
    machine.has_gpu(capability, banner)
    machine.has("c++")
    fetch, libraries, _ = machine.install("cuda")
    assert f"{setup.PREBUILT}/{wheel}" in fetch
    assert f"cuda-toolkit[cudart,cublas]=={wheel[2:4]}.*" in libraries
    assert (machine.libraries / "libcublas.so.12").exists()
    # They would hide the toolkit's own from an engine that is compiled later.
    machine.has("nvcc")
    machine.install("cuda")
    assert not list(machine.libraries.iterdir())


def test_failing_that_the_cpu_build_comes_with_a_warning(machine, monkeypatch):
    machine.has("c++")
    monkeypatch.setenv("FAIL", "download")
    assert verbs(machine.install("vulkan")) == ["download", "wheel", "install"]
    [warning] = [notice.text for notice in machine.notices if notice.warning]
    assert "Vulkan SDK" in warning and "fireside setup --backend vulkan" in warning


def test_a_failed_build_names_its_log_and_is_not_cached(machine, monkeypatch, home):
    machine.has("c++")
    monkeypatch.setenv("FAIL", "--wheel-dir")
    with pytest.raises(EngineError, match=r"setup\.log"):
        machine.install("cpu")
    assert "it broke" in (home / "cache/engine/setup.log").read_text()
    monkeypatch.setenv("FAIL", "nothing at all")
    assert verbs(machine.install("cpu")) == ["wheel", "install"]


def test_with_no_compiler_and_no_wheel_the_error_asks_for_a_compiler(machine, monkeypatch):
    monkeypatch.setenv("FAIL", "download")
    with pytest.raises(EngineError, match=r"C\+\+ compiler is missing"):
        machine.install("cpu")


def test_the_flag_beats_the_variable_which_beats_the_driver(monkeypatch):
    monkeypatch.setattr(setup.machine, "gpu_backend", lambda: "cuda")
    monkeypatch.delenv("FIRESIDE_BACKEND", raising=False)
    assert setup.choose(None) == "cuda"
    monkeypatch.setenv("FIRESIDE_BACKEND", "Vulkan")
    assert (setup.choose(None), setup.choose("cpu")) == ("vulkan", "cpu")
    with pytest.raises(InvalidRequest, match="cuda, rocm"):
        setup.choose("opencl")
