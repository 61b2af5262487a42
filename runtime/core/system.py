"""The calls that differ by operating system: private files, child processes, signals, terminals.

Only POSIX is implemented. Modules that Windows lacks are imported where they are used.
"""

import os
import select
import signal
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fireside.runtime.core.errors import FiresideError

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from subprocess import Popen

IS_LINUX = sys.platform == "linux"
IS_MACOS = sys.platform == "darwin"
IS_WINDOWS = sys.platform == "win32"
# The exit status of a child that the system killed, as it does when memory runs out.
KILLED_STATUS = -signal.SIGKILL
# The user's terminal, even if stdin is a pipe.
TERMINAL_PATH = Path("/dev/tty")
# Arguments of `Popen` for a child that the terminal's Ctrl-C and hang-up must not reach.
DETACHED: dict[str, Any] = {"start_new_session": True}
# Indices into the list that `termios.tcgetattr` returns.
LOCAL_FLAGS, CONTROL_CHARACTERS = 3, 6


def is_private(status: os.stat_result) -> bool:
    """Whether only its owner has access to the file or folder with this status."""
    return not status.st_mode & 0o077


def runtime_dir() -> Path:
    """A folder for state that ends with the process, which only this user can enter."""
    base = os.environ.get("XDG_RUNTIME_DIR", "")
    # After `su`, the variable still names the other user's folder.
    folder = Path(base if os.access(base, os.W_OK) else "/tmp") / f"fireside-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not (stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and is_private(status)):
        raise FiresideError(
            f"{folder} is not a private folder of yours, so the server's secrets cannot go there",
            "remove it, or set XDG_RUNTIME_DIR to a folder of your own",
        )
    return folder


def raise_open_files_limit(num_files: int) -> None:
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, num_files), hard))


def lower_priority() -> None:
    os.nice(10)


def wait_for_stdin(timeout_s: float) -> bool:
    """Whether stdin has data or has ended, within the timeout."""
    return bool(select.select([0], [], [], timeout_s)[0])


def handle_stop_signals(
    loop: "AbstractEventLoop", *, drain: Callable[[], None], abort: Callable[[], None]
) -> None:
    """Call `drain` on a service manager's request to stop, and `abort` on Ctrl-C or a hang-up."""
    loop.add_signal_handler(signal.SIGTERM, drain)
    loop.add_signal_handler(signal.SIGINT, abort)
    # `nohup` ignores the signal, which a handler would undo.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        loop.add_signal_handler(signal.SIGHUP, abort)


def run_in_foreground(start: Callable[[], "Popen[Any]"]) -> int:
    """Start a child that takes over the terminal, and return its exit status as a shell would."""
    # The terminal sends these to the child too. It would inherit SIG_IGN, but not a handler.
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)
    with start() as child:
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda caught, _: child.send_signal(caught))
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def clipboard_commands() -> list[list[str]]:
    """The programs that may put their stdin on this desktop's clipboard, best first."""
    if IS_MACOS:
        return [["pbcopy"]]
    wayland = [["wl-copy"]] if os.environ.get("WAYLAND_DISPLAY") else []
    x11 = [["xclip", "-selection", "clipboard"], ["xsel", "-ib"]]
    return wayland + (x11 if os.environ.get("DISPLAY") else [])


@contextmanager
def handle_suspend(before: Callable[[], None], after: Callable[[], None]) -> Iterator[None]:
    """Call `before` when Ctrl-Z suspends this process, and `after` when it resumes."""

    def suspend(*_: object) -> None:
        before()
        signal.raise_signal(signal.SIGSTOP)
        after()

    previous = signal.signal(signal.SIGTSTP, suspend)
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, previous)


@contextmanager
def cbreak_mode() -> Iterator[None]:
    """Deliver keys one at a time and without echo. Ctrl-C still interrupts."""
    import termios

    previous, modes = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    modes[LOCAL_FLAGS] &= ~(termios.ECHO | termios.ICANON)
    modes[CONTROL_CHARACTERS][termios.VMIN] = 1
    try:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, previous)


@contextmanager
def uninterrupted_output() -> Iterator[None]:
    """Keep each write to the terminal whole: no echo lands inside it, and no key discards it.

    Without NOFLSH, Ctrl-C discards the output that a slow terminal has yet to read.
    """
    import termios

    if not _is_in_foreground():
        yield
        return
    previous, modes = termios.tcgetattr(sys.stdout), termios.tcgetattr(sys.stdout)
    modes[LOCAL_FLAGS] = modes[LOCAL_FLAGS] & ~termios.ECHO | termios.NOFLSH
    try:
        termios.tcsetattr(sys.stdout, termios.TCSANOW, modes)
        yield
    finally:
        # If the modes were set already, another command is drawing here, and restores them.
        if modes != previous and _is_in_foreground():
            termios.tcsetattr(sys.stdout, termios.TCSANOW, previous)


def discard_typeahead() -> None:
    """Discard unread input, as Ctrl-C and Ctrl-Z do without NOFLSH, so that no shell runs it."""
    import termios

    if _is_in_foreground():
        termios.tcflush(sys.stdout, termios.TCIFLUSH)


def _is_in_foreground() -> bool:
    """A background job that changes its terminal's modes is stopped by SIGTTOU."""
    with suppress(OSError):
        return os.tcgetpgrp(sys.stdout.fileno()) == os.getpgrp()
    return False
