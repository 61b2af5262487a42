"""Starting and signalling processes in the same way on POSIX and on Windows."""

import signal
import subprocess
import sys

import pytest

from fireside.runtime.core import system

# Arguments of `Popen` for a process that a test will signal. On Windows that takes a console.
SIGNALLABLE = system.DETACHED if system.IS_WINDOWS else {}
# Only a process that shares a console can send it Ctrl-C, and it must ignore that itself.
SEND_CTRL_C = """
import ctypes, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
kernel.AttachConsole(int(sys.argv[1])) and kernel.GenerateConsoleCtrlEvent(0, 0)
"""
needs_git = pytest.mark.skipif(not system.find_program("git"), reason="needs git")


def interrupt(process):
    """Press Ctrl-C."""
    if system.IS_WINDOWS:
        subprocess.run([system.PYTHON, "-S", "-c", SEND_CTRL_C, str(process.pid)])
    else:
        process.send_signal(signal.SIGINT)


def request_stop(process):
    if system.IS_WINDOWS:
        pytest.skip("Wine delivers no Ctrl-Break, which stands for SIGTERM")
    process.terminate()


def kill(process):
    process.kill()


def limit_file_size(max_bytes):
    """Return a `preexec_fn` after which the disk seems full. Windows has no such limit."""
    resource = pytest.importorskip("resource")
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))


def join(words):
    """Write a command as `--mcp` and the system's shell read it."""
    return " ".join(system.quote(str(word)) for word in words)


def write_program(path, source):
    """Write a Python program that runs by its name. On Windows it is a batch file, as npm's are."""
    path.write_text(f"#!{sys.executable}\n{source}")
    path.chmod(0o755)
    if system.IS_WINDOWS:
        path.with_suffix(".cmd").write_text(f'@"{sys.executable}" "%~dpn0" %*\n')
