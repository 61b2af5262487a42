"""Set up Wine, the bindings and this checkout in it, and run pytest there with these arguments."""

import hashlib
import shutil
import sys
import zipfile
from pathlib import Path

from filelock import FileLock

from tests.support.sources import CACHE
from tests.support.windows import cross_compile, wine

ROOT = Path(__file__).parents[3]
VENV, BINDINGS = wine.DRIVE_C / "venv", wine.DRIVE_C / "bindings"
PYTHON = VENV / "Scripts/python.exe"
PROGRAMS = ["wine", cross_compile.CXX_COMPILER, "cmake", "ninja", "micromamba"]


def install_checkout():
    pins = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    ready = VENV / f"ready-{hashlib.sha256(bytes(ROOT) + pins).hexdigest()[:12]}"
    if ready.exists():
        return
    for outdated in VENV.glob("ready-*"):
        outdated.unlink()
    if not PYTHON.exists():
        wine.run("python", "-m", "venv", wine.windows_path(VENV))
    wine.run(PYTHON, "-m", "pip", "install", "-q", "-c", "constraints.txt", "-e", ".[test]")
    ready.touch()


def main():
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        sys.exit(
            f"error: missing: {', '.join(missing)}\nhint: besides micromamba, on Debian: "
            "apt install wine wine64 g++-mingw-w64-x86-64-posix cmake ninja-build"
        )
    wine.FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(wine.FOLDER / "lock"):
        wheel = cross_compile.build_wheel(wine.FOLDER)
        wine.install_python()
        install_checkout()
        if not any(BINDINGS.glob(f"{wheel.name.partition('-py3')[0]}.dist-info")):
            shutil.rmtree(BINDINGS, ignore_errors=True)
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(BINDINGS)
    folder = str(wine.windows_path(BINDINGS))
    variables = {"FIRESIDE_ENGINE": folder, "PYTHONPATH": folder, "PYTHONUTF8": "1"}
    variables["FIRESIDE_TEST_CACHE"] = str(wine.windows_path(CACHE))
    sys.exit(wine.run(PYTHON, "-m", "pytest", *sys.argv[1:], check=False, **variables))


if __name__ == "__main__":
    main()
