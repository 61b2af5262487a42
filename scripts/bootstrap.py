"""Make the checkout's .venv for scripts/fireside, whose sub-command is the only argument."""

import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin/python"
PIP = [PYTHON, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def run(command, failure):
    if subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(f"error: {failure}")


def install_packages():
    print(f"installing Python packages in {VENV}", flush=True)
    pip = VENV / "bin/pip"
    if not (PYTHON.exists() and pip.exists() and os.fsencode(VENV) in pip.read_bytes()):
        run(
            # Not through a link such as python3, which a system's upgrade points at a new version.
            [Path(sys.executable).resolve(), "-m", "venv", "--clear", VENV],
            "Python could not make .venv; on Debian or Ubuntu, install python3-venv",
        )
    failure = "pip failed, as it says above; check the network, then run this again"
    # Most modules are never imported, and Python compiles the others as it meets them, if it may.
    options = ["--no-warn-conflicts", "--compile" if sys.dont_write_bytecode else "--no-compile"]
    run([*PIP, "install", *options, "-c", "constraints.txt", "--editable", "."], failure)
    # pip does not compile an editable package. Where Python may not write bytecode, as in many
    # containers, every command would compile fireside again, which doubles its start-up time.
    sources = [ROOT / package for package in ("cli", "runtime", "templates")]
    run([VENV / "bin/python", "-m", "compileall", "-q", *sources], "the checkout is not writable")
    # This tells fireside that the environment is its own, to keep its CPU kernels in.
    (VENV / "lib/fireside").mkdir(exist_ok=True)


def main():
    ready, started = VENV / "ready", time.time()
    # Both ends of a pipeline may get here at once, and then the first does the work. This runs
    # before any package is installed, so it cannot use filelock.
    fcntl.flock(os.open(ROOT, os.O_RDONLY), fcntl.LOCK_EX)
    if ready.exists() and ready.stat().st_mtime > started:
        return
    install_packages()
    previous_backend = ready.read_text().strip() if ready.exists() else ""
    backend = os.environ.get("FIRESIDE_BACKEND") or previous_backend
    # `setup` is about to do this itself, with the user's options.
    if backend != previous_backend and sys.argv[1] != "setup":
        status = subprocess.run([VENV / "bin/fireside", "setup"]).returncode
        if status:
            sys.exit(status)
    ready.write_text(f"{backend}\n")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
