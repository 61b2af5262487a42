"""Find the server that a home's commands share, and start it in the background when none runs."""

import fcntl
import os
import socket
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import blake2s
from io import FileIO
from pathlib import Path

from fireside.runtime import VERSION
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.paths import cache_dir, data_dir

BACKLOG = 1024


def socket_path() -> Path:
    """Named by a digest of the home, since a socket's path has only about 100 bytes."""
    return _folder() / f"{_home_digest()}-{VERSION}.sock"


def log_path() -> Path:
    return cache_dir() / "server.log"


def open_log(path: Path) -> FileIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileIO(path, "a", opener=partial(os.open, mode=0o600))


def keep_alive() -> float:
    """How many idle seconds the background server waits before it exits."""
    text = os.environ.get("FIRESIDE_KEEP_ALIVE") or "300"
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise FiresideError(
        f"FIRESIDE_KEEP_ALIVE is {text!r}", "set it to a number of seconds, or to inf for ever"
    )


def connect(start: bool = True) -> socket.socket | None:
    """A connection to the shared server; None if none runs and `start` is false."""
    path = socket_path()
    if (connection := _dial(path)) or not start:
        return connection
    with _locked():
        if connection := _dial(path):
            return connection
        # The server inherits a socket that listens already, so requests just wait until it is up.
        with _listen(path) as listener:
            _spawn(listener)
            return _dial(path)


def take_over(*, ask: bool = True) -> socket.socket | None:
    """The socket for `fireside serve`, if it is free or an idle server leaves it when asked."""
    path = socket_path()
    with _locked():
        if ask:
            _ask_to_leave(path, "if-idle")
        if connection := _dial(path):
            connection.close()
            return None
        return _listen(path)


@contextmanager
def announced(url: str) -> Iterator[None]:
    """Make this process's HTTP address known, in a file whose lock ends when the process does."""
    path = _folder() / f"{_home_digest()}-{os.getpid()}.url"
    with path.open("w") as file:
        print(url, file=file, flush=True)
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def addresses() -> dict[int, str]:
    """The HTTP address of each `fireside serve` in this home, by its process id."""
    found = {}
    for path in sorted(_folder().glob(f"{_home_digest()}-*.url")):
        with suppress(FileNotFoundError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found[int(path.stem.rpartition("-")[2])] = file.read().strip()
    return found


def _home_digest() -> str:
    return blake2s(os.fsencode(data_dir()), digest_size=8).hexdigest()


def _folder() -> Path:
    base = os.environ.get("XDG_RUNTIME_DIR", "")
    # After `su`, the variable still names the other user's folder.
    folder = Path(base if os.access(base, os.W_OK) else "/tmp") / f"fireside-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise FiresideError(
            f"{folder} is not a private folder of yours, so the server's socket cannot go there",
            "remove it, or set XDG_RUNTIME_DIR to a folder of your own",
        )
    return folder


@contextmanager
def _locked() -> Iterator[None]:
    folder = os.open(_folder(), os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def _dial(path: Path) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(str(path))
    except OSError:
        connection.close()
        return None
    return connection


def _listen(path: Path) -> socket.socket:
    """Listen on `path`, in place of a stale socket and of other versions' servers."""
    for old in path.parent.glob(f"{_home_digest()}-*.sock"):
        _ask_to_leave(old, "always")
        old.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(str(path))
    except OSError as error:
        raise FiresideError(
            f"cannot listen on {path}: {error}", "set XDG_RUNTIME_DIR to a folder with a short path"
        ) from None
    path.chmod(0o600)
    listener.listen(BACKLOG)
    return listener


def _ask_to_leave(path: Path, when: str) -> None:
    """Ask the server on `path` to give it up. It may be of any version, so this must not change."""
    if connection := _dial(path):
        with connection, suppress(OSError):
            connection.settimeout(10)
            connection.sendall(f"POST /fireside/leave?when={when} HTTP/1.0\r\n\r\n".encode())
            connection.recv(1024)


def _spawn(listener: socket.socket) -> None:
    """Start the server without the caller's terminal, folder or stdio, or `$(...)` would hang."""
    import subprocess

    environment = dict(os.environ, FIRESIDE_KEEP_ALIVE=str(keep_alive()))
    if environment.get("FIRESIDE_HOME"):
        environment["FIRESIDE_HOME"] = str(data_dir())
    with _stderr() as log:
        subprocess.Popen(
            [sys.executable, "-P", "-m", "fireside.runtime.server", str(listener.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd="/",
            env=environment,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )


def _stderr() -> FileIO:
    """The log, for what Python itself says of a server that cannot start."""
    try:
        return open_log(log_path())
    except OSError:
        # Stored models still run from a read-only home.
        return FileIO(os.devnull, "w")
