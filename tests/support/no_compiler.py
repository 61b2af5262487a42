"""A machine with no compiler, and a stand-in for the wheel of Zig."""

import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import psutil

from fireside.runtime.install import zig
from fireside.runtime.kernels import build
from tests.support.models import install
from tests.support.scripted import scripted_model
from tests.support.servers import wait_for

# Fills its cache, notes each call, and links once `hold` is gone, by copying the build of `c++`.
STAND_IN = """#!{python}
import os, pathlib, shutil, sys, time
folder = pathlib.Path({folder!r})
pathlib.Path(os.environ["ZIG_GLOBAL_CACHE_DIR"], "cached").touch()
if (folder / "fail").exists():
    sys.exit("it broke")
if "-shared" in sys.argv:
    print(os.getpid(), file=open(folder / "links", "a"), flush=True)
    while (folder / "hold").exists():
        time.sleep(0.05)
    shutil.copy({kernels!r}, sys.argv[-1])
"""


class Machine:
    """Has fireside in an environment with no kernels in it, and nothing on its PATH."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.wheels, self.hold = folder, folder / "wheels", folder / "hold"
        self.model = install(scripted_model(folder / "m.gguf", "Hello"), "t/m")
        self.kernels = build.ensure_built().path
        self.scratch = build.zig_folder() / "scratch"
        venv.create(folder / "env", symlinks=True)
        (packages,) = folder.glob("env/lib/*/site-packages")
        (packages / "a.pth").write_text(
            f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
        )
        for name in ("PATH", "TMPDIR", "XDG_CACHE_HOME"):
            (folder / name).mkdir()
            monkeypatch.setenv(name, str(folder / name))
        self.wheels.mkdir()

    def publish_zig(self):
        name = f"{zig.PACKAGE}-{zig.VERSION}"
        with zipfile.ZipFile(self.wheels / f"{name}-py3-none-any.whl", "w") as wheel:
            metadata = f"Metadata-Version: 2.1\nName: {zig.PACKAGE}\nVersion: {zig.VERSION}\n"
            wheel.writestr(f"{name}.dist-info/METADATA", metadata)
            wheel.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            wheel.writestr(f"{name}.dist-info/RECORD", "")
            program = zipfile.ZipInfo("ziglang/zig")
            program.external_attr = 0o100755 << 16
            values = {"folder": str(self.folder), "kernels": str(self.kernels)}
            wheel.writestr(program, STAND_IN.format(python=sys.executable, **values))

    def start(self, *arguments):
        main = "from fireside.cli.app import main; main()"
        return subprocess.Popen(
            [self.folder / "env/bin/python", "-c", main, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *arguments):
        return self.start(*arguments).communicate()[0]

    def chat(self):
        output = self.run("chat", self.model, "hi")
        assert "Hello" in output
        return output

    def links(self):
        """The ids of the processes that have begun to link."""
        file = self.folder / "links"
        return list(map(int, file.read_text().split())) if file.exists() else []

    def processes(self, module):
        command = [str(self.folder / "env/bin/python"), "-P", "-m", f"fireside.runtime.{module}"]
        return [
            each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == command
        ]

    def wait_for_zig(self):
        wait_for(lambda: not self.processes("install.zig"), 300)

    def runs_our_kernels(self):
        (engine,) = self.processes("engine.main")
        return any(Path(area.path).name == self.kernels.name for area in engine.memory_maps())

    def leftovers(self):
        folders = [build.zig_folder(), self.folder / "TMPDIR", self.folder / "XDG_CACHE_HOME"]
        return [path.name for each in folders for path in each.iterdir() if path.name != "lock"]
