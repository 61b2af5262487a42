"""The system calls of Linux and macOS. Their docstrings hold for Windows' versions too."""

import os
import select
import shlex
import signal
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TextIO

from fireside.runtime.core.errors import FiresideError

assert sys.platform != "win32"

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from subprocess import Popen

# The exit status of a child that the system killed, as it does when memory runs out.
KILLED_STATUS = -signal.SIGKILL
# Arguments of `Popen` for a child that the terminal's Ctrl-C and hang-up must not reach.
DETACHED: dict[str, Any] = {"start_new_session": True}
# The program and the variables that start this Python in a child process.
PYTHON = sys.executable
PYTHON_VARIABLES: dict[str, str] = {}
# The largest stack that a thread can have cheaply. It takes memory only as it is used.
MAX_STACK_BYTES = 256 * 2**20
DEFAULT_EDITOR = "vi"
PRIVATE_FOLDER_MODE = 0o700
# How to make a file private, and how to get past a denied permission.
PRIVACY_HINT = "run `chmod 600` on it"
DENIED_HINT = "make it and its folder writable for you, or use another place"
# Indices into the list that `termios.tcgetattr` returns.
LOCAL_FLAGS, CONTROL_CHARACTERS = 3, 6


def open_file(path: str | Path, flags: int, mode: int = 0o666) -> int:
    """An opener for a file that others may rename or delete while it is open.

    A new file is private if `mode` gives no access to the group and to others.
    """
    return os.open(path, flags, mode)


def replace(source: Path, target: Path) -> None:
    source.replace(target)


def try_lock(file: IO[bytes]) -> bool:
    """Lock a file until it is closed, unless it is locked. It stays open to reads and writes."""
    from filelock import lock_descriptor

    return lock_descriptor(file.fileno(), blocking=False)


def user_id() -> str:
    return str(os.getuid())


def is_private(path: Path) -> bool:
    """Whether only its owner has access to a file or a folder."""
    return not path.stat().st_mode & 0o077


def file_mode(path: Path) -> int:
    """The mode for a new file that is to replace this one."""
    return stat.S_IMODE(path.stat().st_mode)


def is_hidden(entry: os.DirEntry[str]) -> bool:
    return entry.name.startswith(".")


def is_link(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink()


def is_closed_pipe(error: OSError) -> bool:
    """Whether a write failed because the reader of its pipe has gone."""
    return isinstance(error, BrokenPipeError)


def default_home() -> Path | None:
    """The folder to use as FIRESIDE_HOME, if the platform's usual folders will not do."""
    return None


def runtime_dir() -> Path:
    """A folder for state that ends with the process, which only this user can enter."""
    base = os.environ.get("XDG_RUNTIME_DIR", "")
    # After `su`, the variable still names the other user's folder.
    folder = Path(base if os.access(base, os.W_OK) else "/tmp") / f"fireside-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not (stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and is_private(folder)):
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


def split_command(text: str) -> list[str]:
    """Split a command into words as a shell would. A quote that is not closed is a ValueError."""
    return shlex.split(text)


def quote(word: str) -> str:
    """Quote a word for `split_command`, or for the user to type in a shell."""
    return shlex.quote(word)


def find_program(name: str, path: str | None = None) -> str | None:
    """Find a program on `path`, or else on the PATH. A name with a folder is taken as it is."""
    import shutil

    return shutil.which(name, path=path)


def program_command(words: list[str], path: str | None = None) -> tuple[list[str], dict[str, str]]:
    """Return the arguments and the extra variables that pass `words` to a program unchanged."""
    return words, {}


def run_editor(editor: str, file: Path) -> int:
    import subprocess

    # Through the shell, as git does, since `editor` may hold arguments.
    return subprocess.call(f"{editor} {quote(str(file))}", shell=True)


def lower_priority() -> None:
    os.nice(10)


def prepare_to_load_libraries(folder: Path) -> None:
    """Make the libraries in `folder` find each other, and crash with no dialog. Here they do."""


def prepare_streams() -> None:
    """Make stdout and stderr take any character and escape code. Here they do already."""


def console_encodings() -> list[str]:
    """The legacy encodings that this system's own commands write to a pipe."""
    return []


def open_terminal() -> AbstractContextManager[TextIO]:
    """Open the user's keyboard, even if stdin and stdout are pipes."""
    return nullcontext(sys.stdin) if os.isatty(0) else Path("/dev/tty").open()


def wait_for_stdin(timeout_s: float) -> bool:
    """Whether stdin has data or has ended, within the timeout."""
    return bool(select.select([0], [], [], timeout_s)[0])


def new_event_loop() -> "AbstractEventLoop":
    import asyncio

    return asyncio.new_event_loop()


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


def copy_to_clipboard(text: str) -> bool:
    """Put text on this desktop's clipboard, and return whether that worked."""
    import subprocess

    programs = [["pbcopy"]] if sys.platform == "darwin" else []
    if os.environ.get("WAYLAND_DISPLAY"):
        programs.append(["wl-copy"])
    if os.environ.get("DISPLAY"):
        programs += [["xclip", "-selection", "clipboard"], ["xsel", "-ib"]]
    # These programs stay on to serve the clipboard: they must hold no pipe, and get no Ctrl-C.
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    data = text.encode(errors="replace")
    for program in programs:
        with suppress(OSError, subprocess.SubprocessError):
            subprocess.run(program, input=data, timeout=5, check=True, **quiet, **DETACHED)
            return True
    return False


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
