"""The log that all of a home's servers write to: two files of a bounded size, with dated lines."""

import logging
from contextlib import suppress
from functools import partial
from io import FileIO, TextIOWrapper
from logging.handlers import RotatingFileHandler
from pathlib import Path

from filelock import FileLock

from fireside.runtime.core import system
from fireside.runtime.core.paths import cache_dir
from fireside.runtime.core.text import printable

MAX_BYTES = 2 * 10**6
LOCK_TIMEOUT_S = 0.2


def path() -> Path:
    return cache_dir() / "server.log"


def backup_path() -> Path:
    return cache_dir() / "server.log.1"


def open_for_append(file: Path) -> FileIO:
    file.parent.mkdir(parents=True, exist_ok=True)
    return FileIO(file, "a", opener=partial(system.open_file, mode=0o600))


class PlainFormatter(logging.Formatter):
    """Strips control codes, since file names and engines' messages reach the log."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return super().formatMessage(record).replace("\n", " ")

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class LogFile(RotatingFileHandler):
    """Reopens the file under a lock for each line, so that several processes can rotate it."""

    def __init__(self) -> None:
        super().__init__(path(), maxBytes=MAX_BYTES, backupCount=1, delay=True)
        line = "%(asctime)s [%(process)d] %(message)s"
        self.setFormatter(PlainFormatter(line, "%Y-%m-%d %H:%M:%S"))
        self._file_lock = FileLock(f"{path()}.lock", LOCK_TIMEOUT_S, poll_interval=0.001)

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError), self._file_lock:
            super().emit(record)
            self.close()

    def handleError(self, record: logging.LogRecord) -> None:
        """Drop the line: a full disk or a read-only home must not fail a request."""

    def _open(self) -> TextIOWrapper:
        file = open_for_append(Path(self.baseFilename))
        return TextIOWrapper(file, "utf-8", "backslashreplace")


def append(text: str) -> None:
    """Add a line to the file, and not to stderr."""
    LogFile().handle(logging.makeLogRecord({"msg": text}))


def last_error(pid: int) -> str:
    """The error that ended the server with this process id, if it logged one."""
    with suppress(OSError):
        for line in reversed(path().read_text("utf-8", "replace").splitlines()):
            if error := line.partition(f" [{pid}] error: ")[2]:
                return error
    return ""
