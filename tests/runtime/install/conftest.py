"""A machine with no bindings, and with stand-ins for pip, the compilers and the GPU."""

import json
import os
from types import SimpleNamespace

import pytest

from fireside.runtime.core import bindings, gpu_driver, hardware, system
from fireside.runtime.core.errors import EngineError
from fireside.runtime.install import prebuilt, probe, toolchains, variants
from fireside.runtime.install.context import BuildContext
from fireside.runtime.install.setup import Installer
from tests.support.indexes import WHEEL, Indexes, make_wheel, without_bindings

# Records each call, prints OUTPUT, and fails if the call holds the word in FAIL.
PIP = """
import json, os, pathlib, shutil, sys, zipfile
call = [*sys.argv[1:], os.environ.get("CMAKE_ARGS", "")]
here = pathlib.Path(__file__).parent
if "--requirement" in call:
    call.insert(0, open(call[call.index("--requirement") + 1]).read())
print(json.dumps(call), file=open(here / "calls", "a"))
print(os.environ["OUTPUT"])
if os.environ["FAIL"] in " ".join(call):
    sys.exit("error: subprocess-exited-with-error\\nERROR: Failed to build one or more wheels")
if "--wheel-dir" in call:
    folder = pathlib.Path(call[call.index("--wheel-dir") + 1])
    folder.mkdir()
    shutil.copy(here / "engine.whl", folder)
if "--dest" in call:
    folder = pathlib.Path(call[call.index("--dest") + 1])
    folder.mkdir(exist_ok=True)
    # As the real wheels are laid out.
    if "msvc-runtime" in " ".join(call):
        data = "msvc_runtime-14.data/data"
        names = [f"{data}/vcomp140.dll", f"{data}/Scripts/vcomp140.dll", "msvc_runtime.pyd"]
    else:
        names = ["nvidia/cublas/lib/libcublas.so.12", "nvidia/cu13/bin/x86_64/cublas64_13.dll"]
    with zipfile.ZipFile(folder / "runtime.whl", "w") as wheel:
        for name in names:
            wheel.writestr(name, "")
"""
GIB = 2**30


def small_wheel(index):
    """A wheel whose libraries hold the name of its index."""
    names = ["llama.dll", "ggml-cpu.dll", f"ggml-{index.rstrip('0123456789')}.dll"]
    return make_wheel({f"llama_cpp/lib/{name}": index for name in names})


EMPTY_WHEEL = small_wheel("cpu")


def in_use():
    """Name the selected build, such as `prebuilt-cpu`."""
    return "-".join(bindings.require().name.split("-")[:2])


def libraries():
    """The text of each library of the selected build."""
    return {path.name: path.read_text() for path in bindings.require().glob("llama_cpp/lib/*")}


class Machine:
    def __init__(self, folder, indexes, monkeypatch):
        self.folder, self.indexes, self.monkeypatch = folder, indexes, monkeypatch
        self.features, self.driver = ["sse2", "avx2"], gpu_driver.NvidiaDriver()
        self.has_vulkan = False
        self.notices, self.steps = [], []
        # The builds that fail their self-test, by the start of their folder's name.
        self.failing = ()
        (folder / "pip.py").write_text(PIP)
        (folder / "engine.whl").write_bytes(EMPTY_WHEEL)
        variables = {"PYTHONPATH": folder, "FAIL": "nothing at all", "OUTPUT": "", "CMAKE_ARGS": ""}
        for name, value in (variables | {"FIRESIDE_ENGINE_INDEX": indexes.url}).items():
            monkeypatch.setenv(name, str(value))
        without_bindings(monkeypatch)
        monkeypatch.setattr(toolchains, "search_path", lambda: str(folder))
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
        for name in ["CUDA_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION"]:
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(hardware, "ROOT", folder / "root")
        monkeypatch.setattr(hardware, "free_memory", lambda: 8 * GIB)
        monkeypatch.setattr(hardware, "processor_features", lambda: self.features)
        monkeypatch.setattr(gpu_driver, "nvidia", lambda: self.driver)
        monkeypatch.setattr(gpu_driver, "has_vulkan", lambda: self.has_vulkan)
        self.run_as("linux")
        monkeypatch.setattr(probe, "self_test", self._self_test)
        monkeypatch.setattr(probe, "report", lambda *_: probe.BindingsReport([], True, ""))

    def _self_test(self, folder, backend):
        if folder.name.startswith(self.failing):
            raise EngineError("it fails its self-test")

    def run_as(self, name):
        """Make set-up choose as it would on another operating system."""
        flags = {f"IS_{each.upper()}": each == name for each in ("linux", "macos", "windows")}
        for module in (gpu_driver, prebuilt, toolchains, variants):
            self.monkeypatch.setattr(module, "system", SimpleNamespace(**flags))

    def notify(self, text, warning=False):
        self.notices.append((text, warning))

    def progress(self, label, done=0, total=0):
        self.steps.append((label, done, total))

    def warnings(self):
        return "\n".join(text for text, warning in self.notices if warning)

    def add_compilers(self, *compilers):
        for compiler in compilers:
            self.add_program(compiler, "echo version 1")

    def add_nvidia(self, *capabilities, cuda=(12, 8)):
        gpus = tuple(gpu_driver.NvidiaGpu(each, 8 * GIB) for each in capabilities)
        self.driver = gpu_driver.NvidiaDriver(cuda, gpus)

    def add_rocm(self, version="7.2.4-83", target=110000):
        node = "sys/class/kfd/kfd/topology/nodes/1/properties"
        self.add_files({"dev/kfd": "", "opt/rocm/.info/version": version})
        self.add_files({node: f"simd_count 192\ngfx_target_version {target}\n"})

    def add_files(self, files):
        for name, text in files.items():
            (hardware.ROOT / name).parent.mkdir(parents=True, exist_ok=True)
            (hardware.ROOT / name).write_text(text)

    def publish_wheels(self, *indexes):
        self.indexes.wheels |= {index: {WHEEL: small_wheel(index)} for index in indexes}

    def fetched_indexes(self):
        return list(dict.fromkeys(name.partition("/")[0] for name in self.indexes.downloads()))

    def add_program(self, name, script):
        if system.IS_WINDOWS:
            pytest.skip("nothing is compiled on Windows")
        (self.folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / name).chmod(0o755)

    def install(self, backend, preferred=None):
        """Run a set-up, and return the calls that it made to pip."""
        (self.folder / "calls").write_text("")
        Installer(BuildContext(self)).install(backend, preferred)
        return [json.loads(line) for line in (self.folder / "calls").read_text().splitlines()]


@pytest.fixture
def machine(home, tmp_path, monkeypatch):
    with Indexes() as indexes:
        yield Machine(tmp_path, indexes, monkeypatch)
