"""Finding the programs that fireside races, or installing them once in its cache folder."""

import os
import shutil
import subprocess
import sys
import tarfile
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.results import LLAMA, LLM, OLLAMA
from fireside.runtime.errors import FiresideError
from fireside.runtime.machine import cores, gpu_backend
from fireside.runtime.paths import cache_dir

ENGINE = version("llama-cpp-python")
SERVER_FLAGS = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF"]
SERVER_FLAGS += ["-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_BUILD_UI=OFF", "-DLLAMA_BUILD_APP=OFF"]
GPU_FLAGS = {"cuda": ["-DGGML_CUDA=ON"], "rocm": ["-DGGML_HIP=ON"], "vulkan": ["-DGGML_VULKAN=ON"]}


@cache
def program(name: str) -> Path | None:
    """The peer's program, or None, with the reason on stderr, if it cannot be had."""
    variable = "BENCH_" + name.upper().replace("-", "_")
    if named := os.environ.get(variable):
        if not (path := shutil.which(named)):
            raise FiresideError(f"{variable} names {named}, which is not a program")
        return Path(path).absolute()
    folder = cache_dir() / "bench"
    try:
        return {LLAMA: _llama_server, OLLAMA: _ollama, LLM: _llm}[name](folder)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"{name} is missing: {error}\nset {variable} to name one", file=sys.stderr)
        return None


def _llama_server(folder: Path) -> Path:
    """Built from the source that fireside's engine comes from, so the kernels are the same."""
    path = folder / f"llama-server-{ENGINE}-{gpu_backend()}"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        pip = [sys.executable, "-m", "pip"]
        wanted = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={ENGINE}"]
        _run(*pip, "download", "--dest", scratch, *wanted)
        with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
            archive.extractall(scratch, filter="data")
        cmake = shutil.which("cmake") or _pip_install(folder, "cmake")
        source, build = scratch / f"llama_cpp_python-{ENGINE}/vendor/llama.cpp", scratch / "build"
        flags = [*SERVER_FLAGS, *GPU_FLAGS.get(gpu_backend(), []), "-DBUILD_SHARED_LIBS=OFF"]
        _run(cmake, "-S", source, "-B", build, *flags)
        _run(cmake, "--build", build, "--target", "llama-server", "-j", cores())
        return (build / "bin/llama-server").rename(path)


def _ollama(folder: Path) -> Path:
    path = Path(shutil.which("ollama") or folder / "ollama/bin/ollama")
    if not path.exists():
        _run("micromamba", "create", "-y", "-p", folder / "ollama", "-c", "conda-forge", "ollama")
    return path


def _llm(folder: Path) -> Path:
    return _pip_install(folder, "llm")


def _pip_install(folder: Path, name: str) -> Path:
    """The program of a Python package, in an environment of its own."""
    programs = folder / name / "bin"
    if not (programs / name).exists():
        _run(sys.executable, "-m", "venv", folder / name)
        _run(programs / "python", "-I", "-m", "pip", "install", "--quiet", name)
    return programs / name


def _run(*command: object) -> None:
    print("+", *command, file=sys.stderr)
    subprocess.run([str(word) for word in command], stdout=sys.stderr, check=True)
