"""Compiling the bindings: flags, caching, progress and errors."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from fireside.runtime.core import bindings, system
from fireside.runtime.core.errors import EngineError
from fireside.runtime.install import compile
from tests.support.sources import engine_source

# From the logs of builds, shortened.
VULKAN = """\
  [45/446] : && /usr/bin/cmake -E rm -f vendor/hash/libvendor-hash.a
  [46/446] cd vulkan-shaders-gen-build && /usr/bin/cmake --build . --config Release
  [1/2] Building CXX object CMakeFiles/vulkan-shaders-gen.dir/vulkan-shaders-gen.cpp.o
  [2/2] Linking CXX executable vulkan-shaders-gen
  [47/446] cd vulkan-shaders-gen-build && /usr/bin/cmake -E env --unset=DESTDIR"""
FAILURES = {
    """\
  FAILED: ggml-vulkan.cpp.o
  /usr/bin/g++ -Werror=return-type -o ggml-vulkan.cpp.o -c /tmp/src/ggml-vulkan.cpp
  /tmp/src/ggml-vulkan.cpp:31:10: fatal error: spirv/unified1/spirv.hpp: No such file or directory
  /tmp/src/other.cpp:9:1: error: a later one""": (
        "ggml-vulkan.cpp:31:10: fatal error: spirv/unified1/spirv.hpp: No such file or directory"
    ),
    """\
  CMake Error at FindPackageHandleStandardArgs.cmake:230 (message):
    Could NOT find Vulkan (missing: Vulkan_LIBRARY
    Vulkan_INCLUDE_DIR)
  Call Stack (most recent call first):""": "Vulkan (missing: Vulkan_LIBRARY Vulkan_INCLUDE_DIR)",
    "  c++: fatal error: Killed signal terminated program cc1plus": "program cc1plus",
    "ERROR: No matching distribution found for llama-cpp-python": "found for llama-cpp-python",
}


def test_the_pinned_version_is_compiled_for_this_processor_with_rpc(machine):
    machine.add_compilers("c++", "nvcc")
    [build] = machine.install("cuda", "compiled")
    assert build[0] == f"llama-cpp-python==0.3.38 --hash=sha256:{bindings.SDIST_SHA256}\n"
    assert {"-DGGML_CUDA=ON", "-DGGML_RPC=ON", "-DGGML_NATIVE=ON"} < set(shlex.split(build[-1]))


def test_a_build_is_cached_by_its_flags(machine, monkeypatch):
    machine.add_compilers("c++", "glslc")
    assert machine.install("cpu") and machine.install("vulkan")
    assert not machine.install("cpu")
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_OPENMP=OFF")
    assert "-DGGML_OPENMP=OFF" in machine.install("cpu")[0][-1]


def test_a_cuda_build_is_not_reused_for_another_gpu_or_toolkit(machine):
    machine.add_compilers("c++", "nvcc")
    machine.add_nvidia((8, 6))
    assert machine.install("cuda") and not machine.install("cuda")
    machine.add_nvidia((12, 0))
    assert machine.install("cuda")
    machine.add_program("nvcc", "echo version 2")
    assert machine.install("cuda")


@pytest.mark.parametrize(("capability", "compiles"), [((5, 2), 0), ((12, 0), 0), ((8, 6), 1)])
def test_an_nvcc_that_lacks_the_gpu_is_not_run(machine, capability, compiles):
    machine.add_compilers("c++")
    machine.add_program("nvcc", "echo compute_75 compute_86 compute_90")
    machine.add_nvidia(capability)
    calls = machine.install("cuda", "compiled")
    assert sum("GGML_CUDA" in call[-1] for call in calls) == compiles
    assert ("does not support the GPU" in machine.warnings()) != compiles


@pytest.mark.parametrize(
    ("version", "target", "cause"),
    [("6.2.4", 110000, "needs ROCm 6.3"), ("7.2.4", 100301, "gfx1031"), ("6.4.1", 110000, None)],
)
def test_a_rocm_that_is_too_old_or_lacks_the_gpu_is_not_run(machine, version, target, cause):
    machine.add_compilers("c++", "hipcc")
    machine.add_rocm(version, target)
    machine.add_files({"opt/rocm/lib/rocblas/library/TensileLibrary_lazy_gfx1100.dat": ""})
    [build] = machine.install("rocm", "compiled")
    assert ("GGML_HIP" in build[-1]) == (cause is None)
    assert (cause or "") in machine.warnings()


def test_progress_ignores_the_counts_of_a_nested_build(machine, monkeypatch):
    machine.add_compilers("c++", "glslc")
    monkeypatch.setenv("OUTPUT", VULKAN)
    machine.install("vulkan")
    assert [step[1:] for step in machine.steps if step[2]] == [(45, 446), (46, 446), (47, 446)]


@pytest.mark.parametrize(("output", "ending"), FAILURES.items(), ids=range(len(FAILURES)))
def test_a_failed_build_gives_its_first_error_and_its_log(machine, monkeypatch, output, ending):
    machine.add_compilers("c++")
    monkeypatch.setenv("FAIL", "--wheel-dir")
    monkeypatch.setenv("OUTPUT", output)
    with pytest.raises(EngineError) as failure:
        machine.install("cpu")
    log = bindings.install_root() / "setup.log"
    assert failure.value.message.endswith(ending) and str(log) in failure.value.hint
    assert output in log.read_text()
    monkeypatch.setenv("FAIL", "nothing at all")
    assert machine.install("cpu")


@pytest.fixture(scope="module")
def compile_commands(tmp_path_factory):
    """How CMake would compile each file of llama.cpp."""
    if system.IS_WINDOWS or not shutil.which("cmake"):
        pytest.skip("needs CMake, and GCC or Clang")
    folder = tmp_path_factory.mktemp("build")
    flags = [f"-DCMAKE_PROJECT_INCLUDE={compile.QUICK_CMAKE}", "-DCMAKE_BUILD_TYPE=Release"]
    flags += ["-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", f"-DSKBUILD_PLATLIB_DIR={folder}"]
    subprocess.run(["cmake", "-S", engine_source().parents[1], "-B", folder, *flags], check=True)
    return json.loads((folder / "compile_commands.json").read_text())


def test_gcc_keeps_the_stores_that_set_up_amx_tiles(compile_commands):
    command = next(
        unit["command"] for unit in compile_commands if unit["file"].endswith("amx/mmq.cpp")
    )
    compiler, *flags = shlex.split(command)
    is_gcc = b"Free Software Foundation" in subprocess.check_output([compiler, "--version"])
    assert ({"-fno-tree-dse", "-fno-dse"} < set(flags)) == is_gcc


def test_the_quick_build_leaves_the_kernels_and_the_decode_path_optimized(compile_commands):
    levels = {}
    for unit in compile_commands:
        files = [unit["file"]]
        if unit["file"].endswith(".cxx"):
            files = re.findall('"(.*)"', Path(unit["file"]).read_text())
        for file in (file.rpartition("llama.cpp/")[2] for file in files):
            assert file not in levels
            levels[file] = re.findall(r" -O(\w)", unit["command"])[-1]
    assert {level for file, level in levels.items() if "/ggml-cpu/" in file} == {"3"}
    for name in ["batch", "context", "graph", "kv-cache", "memory-recurrent", "vocab"]:
        assert levels[f"src/llama-{name}.cpp"] == "2"
    assert (levels["src/models/llama.cpp"], levels["src/models/gemma4.cpp"]) == ("0", "g")
    assert not [file for file in levels if file.startswith("common/")]
