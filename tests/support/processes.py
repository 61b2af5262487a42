"""Starting and signalling processes in the same way on POSIX and on Windows."""

import signal
import subprocess
import sys

import pytest

from fireside.runtime.core import system

# Arguments of `Popen` for a process that a test will signal. On Windows that takes a console.
SIGNALLABLE = system.DETACHED if system.IS_WINDOWS else {}
# Only a process that shares a console can send it an event, and it must ignore that itself.
SEND_CONSOLE_EVENT = """
import ctypes, signal, sys
for number in signal.SIGINT, signal.SIGBREAK:
    signal.signal(number, signal.SIG_IGN)
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
kernel.AttachConsole(int(sys.argv[1])) and kernel.GenerateConsoleCtrlEvent(int(sys.argv[2]), 0)
"""
needs_git = pytest.mark.skipif(not system.find_program("git"), reason="needs git")


def interrupt(process):
    """Press Ctrl-C."""
    _send(process, signal.SIGINT, console_event=0)


def request_stop(process):
    """Send SIGTERM, or on Windows Ctrl-Break."""
    _send(process, signal.SIGTERM, console_event=1)


def kill(process):
    process.kill()


def _send(process, signal_number, console_event):
    if system.IS_WINDOWS:
        arguments = map(str, [process.pid, console_event])
        subprocess.run([system.PYTHON, "-S", "-c", SEND_CONSOLE_EVENT, *arguments])
    else:
        process.send_signal(signal_number)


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
