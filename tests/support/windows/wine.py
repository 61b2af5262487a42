"""Sets up Windows' CPython under Wine, once, and runs programs there."""

import os
import shutil
import subprocess
from pathlib import PureWindowsPath

from tests.support.sources import CACHE
from tests.support.windows.cross_compile import C_COMPILER

FOLDER = CACHE / "windows"
PREFIX = FOLDER / "prefix"
DRIVE_C = PREFIX / "drive_c"
PYTHON = DRIVE_C / "Python"
# Rust's standard library calls this function, which Wine 8 lacks.
PROCESS_PRNG = """
int SystemFunction036(void *buffer, unsigned long size);
__declspec(dllexport) int ProcessPrng(void *buffer, unsigned long long size) {
    return SystemFunction036(buffer, size);
}
"""


def windows_path(path):
    """Spell an absolute path of this machine as Windows programs see it."""
    if path.is_relative_to(DRIVE_C):
        return PureWindowsPath("C:/", path.relative_to(DRIVE_C))
    return PureWindowsPath("Z:", path)


def environment():
    """This process's variables, without those that would mislead a Windows program."""
    withheld = ("PYTHON", "FIRESIDE_", "VIRTUAL_ENV", "XDG_", "SHELL", "EDITOR", "VISUAL", "TMUX")
    # Windows' sockets refuse a timeout of years, as some mirrors set.
    withheld += ("HF_HUB_ETAG_TIMEOUT",)
    return {name: value for name, value in os.environ.items() if not name.startswith(withheld)} | {
        "WINEPREFIX": str(PREFIX),
        "WINEDEBUG": "-all",
        # No Mono, Gecko or debugger, and Microsoft's own C runtime.
        "WINEDLLOVERRIDES": "mscoree,mshtml=;ucrtbase=n,b;winedbg.exe=d",
        "WINEPATH": f"{windows_path(PYTHON)};{windows_path(PYTHON / 'Library/bin')}",
        # Wine takes the encoding of file names from the locale, and its code pages too.
        "LC_ALL": "C.UTF-8",
    }


def run(*command, check=True, **variables):
    # Python there cannot start if its output is a file of this system, so a pipe goes between.
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["wine", *command], env=environment() | variables, **pipes) as process:
        while output := process.stdout.read1():
            os.write(1, output)
    if check and process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return process.returncode


def install_python():
    if PYTHON.exists():
        return
    run("winecfg", "/v", "win10")
    shim = DRIVE_C / "windows/system32/bcryptprimitives.dll"
    compile_shim = [C_COMPILER, "-shared", "-o", shim, "-xc", "-", "-ladvapi32"]
    subprocess.run(compile_shim, input=PROCESS_PRNG, text=True, check=True)
    staging = FOLDER / "python"
    shutil.rmtree(staging, ignore_errors=True)
    create = ["micromamba", "create", "--yes", "--prefix", staging, "--platform", "win-64"]
    packages = ["python=3.12", "ucrt", "vc14_runtime"]
    subprocess.run([*create, "--quiet", "--channel", "conda-forge", *packages], check=True)
    # Wine lacks WMI's functions and CopyFile2, and the standard library can do without them.
    (staging / "DLLs/_wmi.pyd").unlink()
    module = staging / "Lib/shutil.py"
    source = module.read_bytes().replace(b'hasattr(_winapi, "CopyFile2")', b"False")
    # The file is a hard link into micromamba's cache.
    module.unlink()
    module.write_bytes(source)
    # micromamba puts pip in `lib`, which Windows cannot tell from `Lib`.
    shutil.rmtree(staging / "lib")
    staging.rename(PYTHON)
