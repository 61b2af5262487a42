"""A machine with no bindings, and with stand-ins for pip, the compilers and the GPU."""

import json

import pytest

from fireside.runtime.core import gpu_driver
from fireside.runtime.core.errors import EngineError
from fireside.runtime.install import probe, toolchains
from fireside.runtime.install.context import BuildContext
from fireside.runtime.install.setup import Installer
from tests.support.indexes import WHEEL, Indexes, make_wheel, without_bindings

# Records each call, prints OUTPUT, and fails if the call holds the word in FAIL.
PIP = """
import json, os, pathlib, shutil, sys
call = [*sys.argv[1:], os.environ.get("CMAKE_ARGS", "")]
here = pathlib.Path(__file__).parent
print(json.dumps(call), file=open(here / "calls", "a"))
print(os.environ["OUTPUT"])
if os.environ["FAIL"] in " ".join(call):
    sys.exit("error: subprocess-exited-with-error\\nERROR: Failed to build one or more wheels")
if "--wheel-dir" in call:
    folder = pathlib.Path(call[call.index("--wheel-dir") + 1])
    folder.mkdir()
    shutil.copy(here / "engine.whl", folder)
if "--target" in call:
    folder = pathlib.Path(call[call.index("--target") + 1], "nvidia/cublas/lib")
    folder.mkdir(parents=True)
    (folder / "libcublas.so.12").touch()
"""
EMPTY_WHEEL = make_wheel({"llama_cpp/lib/libllama.so": ""})


class Machine:
    def __init__(self, folder, indexes, monkeypatch):
        self.folder, self.indexes = folder, indexes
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
        monkeypatch.setenv("PATH", str(folder), prepend=":")
        monkeypatch.setattr(gpu_driver, "has_vulkan", lambda: False)
        monkeypatch.setattr(probe, "self_test", self._self_test)
        monkeypatch.setattr(probe, "report", lambda *_: probe.BindingsReport([], True, ""))

    def _self_test(self, folder, backend):
        if folder.name.startswith(self.failing):
            raise EngineError("it fails its self-test")

    def notify(self, text, warning=False):
        self.notices.append((text, warning))

    def progress(self, label, done=0, total=0):
        self.steps.append((label, done, total))

    def warnings(self):
        return "\n".join(text for text, warning in self.notices if warning)

    def add_compilers(self, *compilers):
        for compiler in compilers:
            self.add_program(compiler, "echo version 1")

    def add_gpu(self, capability, banner="CUDA Version: 12.8"):
        self.add_program("nvidia-smi", f'[ $# = 0 ] && echo "| {banner} |" || echo {capability}')

    def publish_wheels(self, *indexes):
        self.indexes.wheels |= {index: {WHEEL: EMPTY_WHEEL} for index in indexes}

    def add_program(self, name, script):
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
