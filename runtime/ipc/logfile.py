"""The log that all of a home's servers write to: two files of a bounded size, with dated lines."""

import fcntl
import logging
import os
import time
from contextlib import suppress
from pathlib import Path

from fireside.runtime.core.text import printable
from fireside.runtime.ipc.background import log_path, open_log

# A file of this size becomes the older one, in place of the one before it.
MAX_BYTES = 2 * 10**6


class PlainFormatter(logging.Formatter):
    """Names of files and engines' messages reach the log, and must stay text on a terminal."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return super().formatMessage(record).replace("\n", " ")

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class LogFile(logging.Handler):
    """Opens the file for each line, since logging's own rotation is for one process only."""

    def __init__(self) -> None:
        super().__init__()
        self._path = log_path()
        self.setFormatter(PlainFormatter())

    def emit(self, record: logging.LogRecord) -> None:
        text = f"{time.strftime('%Y-%m-%d %H:%M:%S')} [{os.getpid()}] {self.format(record)}\n"
        # A full disk or a read-only home costs only the log.
        with suppress(OSError), open_log(self._path) as file:
            file.write(text.encode(errors="backslashreplace"))
            if file.tell() >= MAX_BYTES:
                # Only one of several servers that find it full may move it.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(file.fileno()), self._path.stat()):
                    self._path.replace(older(self._path))


def older(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")


def append(text: str) -> None:
    """Add a line that is for the file alone."""
    LogFile().handle(logging.makeLogRecord({"msg": text}))


def last_error(process: int) -> str:
    """Why that server ended, if it said."""
    with suppress(OSError):
        for line in reversed(log_path().read_text(errors="replace").splitlines()):
            if error := line.partition(f" [{process}] error: ")[2]:
                return error
    return ""
