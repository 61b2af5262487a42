"""Make the checkout's .venv for scripts/fireside, whose sub-command is the only argument."""

import fcntl
import os
import subprocess
import sys
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin/python"
PIP = [PYTHON, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def run(command, failure):
    if subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(f"error: {failure}")


def install_packages():
    """Everything but the engine, which pip would compile without our flags."""
    print(f"installing Python packages in {VENV}", flush=True)
    pip = VENV / "bin/pip"
    if not (PYTHON.exists() and pip.exists() and os.fsencode(VENV) in pip.read_bytes()):
        run(
            # Not through a link such as python3, which a system's upgrade points at a new version.
            [Path(sys.executable).resolve(), "-m", "venv", "--clear", VENV],
            "Python could not make .venv; on Debian or Ubuntu, install python3-venv",
        )
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    # diskcache is all that the engine's bindings need beyond what fireside does.
    packages = ["diskcache", *(need for need in needs if not need.startswith("llama-cpp-python"))]
    failure = "pip failed, as it says above; check the network, then run this again"
    run([*PIP, "install", "--no-warn-conflicts", "-c", "constraints.txt", *packages], failure)
    run([*PIP, "install", "--no-deps", "--editable", "."], failure)


def main():
    ready, began = VENV / "ready", time.time()
    # Both ends of a pipeline may get here at once, and then the first does the work.
    fcntl.flock(os.open(ROOT, os.O_RDONLY), fcntl.LOCK_EX)
    if ready.exists() and ready.stat().st_mtime > began:
        return
    install_packages()
    if sys.argv[1] == "setup":
        # It is about to install the engine itself, with the user's options.
        return
    before = ready.read_text().strip() if ready.exists() else ""
    backend = os.environ.get("FIRESIDE_BACKEND") or before
    has_engine = subprocess.run([*PIP, "check"], capture_output=True).returncode == 0
    if backend != before or not has_engine:
        setup = [VENV / "bin/fireside", "setup", *(["--backend", backend] if backend else [])]
        if status := subprocess.run(setup).returncode:
            sys.exit(status)
    ready.write_text(f"{backend}\n")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
