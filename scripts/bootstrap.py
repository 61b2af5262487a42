"""Make the checkout's .venv for scripts/fireside, whose sub-command is the only argument."""

import errno
import os
import subprocess
import sys
from pathlib import Path

IS_WINDOWS = sys.platform == "win32"
ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
# Holds the FIRESIDE_BACKEND of the last set-up.
READY = VENV / "ready"
PYTHON, FIRESIDE, PIP = (
    VENV / (f"Scripts/{name}.exe" if IS_WINDOWS else f"bin/{name}")
    for name in ("python", "fireside", "pip")
)
# Each of these would send the packages to another place than .venv.
PIP_DESTINATIONS = ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT")


def run(command, failure):
    env = {name: value for name, value in os.environ.items() if name not in PIP_DESTINATIONS}
    if subprocess.run(command, cwd=ROOT, env=env).returncode:
        sys.exit(f"error: {failure}")


def runs_this_venv(program):
    """A .venv holds its own path, so one that was moved is broken, and a copy runs the original."""
    return PYTHON.exists() and program.exists() and bytes(PYTHON.parent) in program.read_bytes()


def chosen_backends():
    """Return the backend of the last set-up, and the one that is wanted now."""
    previous = READY.read_text().strip() if READY.exists() else ""
    return previous, os.environ.get("FIRESIDE_BACKEND") or previous


def is_ready():
    if not (READY.exists() and runs_this_venv(FIRESIDE)):
        return False
    pinned_at = max((ROOT / name).stat().st_mtime for name in ("pyproject.toml", "constraints.txt"))
    previous, backend = chosen_backends()
    return pinned_at <= READY.stat().st_mtime and backend == previous


def lock():
    """Keep other set-ups out until this process ends. filelock is not installed yet."""
    if not IS_WINDOWS:
        import fcntl

        fcntl.flock(os.open(ROOT, os.O_RDONLY), fcntl.LOCK_EX)
        return
    import msvcrt

    # A locked byte cannot be read, so it lies past the end of the file.
    descriptor = os.open(__file__, os.O_RDONLY)
    os.lseek(descriptor, 2**30, os.SEEK_SET)
    while True:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_LOCK, 1)
            return
        except OSError as error:
            # Each try gives up so after ten seconds. Any other error is a drive without locks.
            if error.errno != errno.EDEADLOCK:
                return


def install_packages():
    print(f"installing Python packages in {VENV}", flush=True)
    if not runs_this_venv(PIP):
        run(
            # Not through a link such as python3, which a system's upgrade points at a new version.
            [Path(sys.executable).resolve(), "-m", "venv", "--clear", VENV],
            "Python could not make .venv; on Debian or Ubuntu, install python3-venv",
        )
    failure = "pip failed, as it says above; mend that, then run this again"
    install = [PYTHON, "-m", "pip", "--quiet", "--disable-pip-version-check", "install"]
    install += ["--no-user", "--no-warn-conflicts"]
    # Most modules are never imported, and Python compiles the others as it meets them, if it may.
    install.append("--compile" if sys.dont_write_bytecode else "--no-compile")
    run([*install, "-c", "constraints.txt", "--editable", "."], failure)
    # pip does not compile an editable package. Where Python may not write bytecode, as in many
    # containers, every command would compile fireside again, which doubles its start-up time.
    sources = [ROOT / package for package in ("cli", "runtime", "templates")]
    run([PYTHON, "-m", "compileall", "-q", *sources], "the checkout is not writable")
    # This tells fireside that the environment is its own, to keep its CPU kernels in.
    (VENV / "lib/fireside").mkdir(exist_ok=True)


def main():
    if sys.version_info < (3, 11):  # noqa: UP036 (on Windows, any Python may get here)
        sys.exit(f"error: fireside needs Python 3.11 or newer, and {sys.executable} is older")
    # Both ends of a pipeline may get here at once, and then the first does the work.
    lock()
    if is_ready():
        return
    install_packages()
    previous, backend = chosen_backends()
    # `setup` is about to do this itself, with the user's options.
    needs_setup = backend != previous and sys.argv[1] != "setup"
    if needs_setup and (status := subprocess.run([FIRESIDE, "setup"]).returncode):
        sys.exit(status)
    READY.write_text(f"{backend}\n")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
