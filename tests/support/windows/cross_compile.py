"""Cross-compiles a wheel of the bindings that stands in for the author's CPU wheel for Windows.

Like his, it has no RPC, and ggml's DLLs export only what its headers mark for export.
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from fireside.runtime.core import bindings
from fireside.runtime.install.compile import QUICK_CMAKE
from tests.support.sources import engine_source

C_COMPILER, CXX_COMPILER = "x86_64-w64-mingw32-gcc-posix", "x86_64-w64-mingw32-g++-posix"
WHEEL_NAME = f"{bindings.DIST_NAME}-py3-none-win_amd64.whl"
# MinGW cannot align its stack for AVX, so aligned moves of spilled vectors would crash.
COMPILER_FLAGS = "-Wa,-mbig-obj,-muse-unaligned-vector-move"
CMAKE_OPTIONS = {
    "CMAKE_SYSTEM_NAME": "Windows",
    "CMAKE_SYSTEM_PROCESSOR": "AMD64",
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_C_COMPILER": C_COMPILER,
    "CMAKE_CXX_COMPILER": CXX_COMPILER,
    # MinGW 10 lacks a structure that ggml's C uses from Windows 8 on, and its C++ needs Windows 8.
    "CMAKE_C_FLAGS": f"{COMPILER_FLAGS} -D_WIN32_WINNT=0x0601",
    "CMAKE_CXX_FLAGS": f"{COMPILER_FLAGS} -D_WIN32_WINNT=0x0A00",
    "CMAKE_PROJECT_INCLUDE": QUICK_CMAKE,
    "GGML_NATIVE": "OFF",
    "GGML_OPENMP": "OFF",
    **dict.fromkeys(["GGML_SSE42", "GGML_AVX", "GGML_AVX2", "GGML_FMA", "GGML_F16C"], "ON"),
}
# The author's llama.dll also exports every C++ function. This is the one that fireside calls.
EXPORT_GET_SCHED = r"""
asm(".section .drectve; .ascii \" -export:"
    "\\\"?get_sched@llama_context@@QEBAPEAUggml_backend_sched@@XZ\\\""
    "=_ZNK13llama_context9get_schedEv\"; .text");
"""
MINGW_RUNTIME = ["libstdc++-6.dll", "libgcc_s_seh-1.dll", "libwinpthread-1.dll"]


def build_wheel(folder):
    """Return the wheel in `folder`, compiling it if it is not there yet."""
    wheel = folder / WHEEL_NAME
    if not wheel.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            source, build, contents = (Path(scratch, name) for name in ("source", "build", "wheel"))
            _copy_source(source)
            options = [f"-D{name}={value}" for name, value in CMAKE_OPTIONS.items()]
            subprocess.run(
                ["cmake", "-G", "Ninja", "-S", source, "-B", build, *options], check=True
            )
            subprocess.run(["ninja", "-C", build, f"-j{os.cpu_count()}", "mtmd"], check=True)
            _lay_out_wheel(source, build, contents)
            Path(shutil.make_archive(contents, "zip", contents)).rename(wheel)
    return wheel


def _copy_source(destination):
    """Copy the source, with its headers' branch for MSVC turned on for MinGW.

    Their other branch marks nothing for export, and then MinGW exports every symbol.
    """
    shutil.copytree(
        engine_source().parent.parent, destination, ignore=shutil.ignore_patterns("*.gguf")
    )
    for header in destination.rglob("*.h"):
        header.write_bytes(header.read_bytes().replace(b" && !defined(__MINGW32__)", b""))
    with (destination / "vendor/llama.cpp/src/llama-context.cpp").open("a") as file:
        file.write(EXPORT_GET_SCHED)


def _lay_out_wheel(source, build, contents):
    libraries = shutil.copytree(source / "llama_cpp", contents / "llama_cpp") / "lib"
    libraries.mkdir(exist_ok=True)
    for library in build.rglob("*.dll"):
        shutil.copy(library, libraries)
    for name in MINGW_RUNTIME:
        path = subprocess.check_output([CXX_COMPILER, f"-print-file-name={name}"], text=True)
        shutil.copy(path.strip(), libraries)
    metadata = contents / f"{bindings.DIST_NAME}.dist-info"
    metadata.mkdir()
    shutil.copy(source / "PKG-INFO", metadata / "METADATA")
