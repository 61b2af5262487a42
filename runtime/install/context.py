"""What the steps of one set-up share: the lock, a scratch folder, a log, pip and a reporter."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from fireside.runtime.core import bindings
from fireside.runtime.core.errors import EngineError
from fireside.runtime.install import toolchains
from fireside.runtime.store.reporter import Reporter

# Error lines in pip's output, most specific first: a compiler's, CMake's, then pip's own.
ERROR_PATTERNS = [
    r"[^\s/]+: (?:fatal )?error\b.*|nvcc fatal.*|undefined reference to.*",
    r"CMake Error.*(?:\n {4}.*)*",
    r"ERROR: .*",
]


class Cancelled(Exception):
    """The set-up was cancelled from another thread."""


class WouldRecur(EngineError):
    """A failure that another wheel of the same backend would most likely meet too."""


class BuildContext:
    """One set-up. As a `Reporter`, it raises `Cancelled` from any report after `cancel`."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter
        self.root = bindings.install_root()
        self.scratch, self.log = self.root / "scratch", self.root / "setup.log"
        self._cancelled = threading.Event()
        self._pip_process: psutil.Popen | None = None

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other set-ups out, and provide an empty scratch folder."""
        self.root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.root / "lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            self.notify("another command is setting up the engine; waiting for it")
            lock.acquire(cancel_check=self._cancelled.is_set)
        try:
            # A set-up that was killed leaves its scratch folder behind.
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir()
            yield
        finally:
            shutil.rmtree(self.scratch, ignore_errors=True)
            lock.release()

    def notify(self, text: str, warning: bool = False) -> None:
        self._raise_if_cancelled()
        self.reporter.notify(text, warning)

    def progress(self, label: str, done: int = 0, total: int = 0) -> None:
        self._raise_if_cancelled()
        self.reporter.progress(label, done, total)

    def cancel(self) -> None:
        """Stop the set-up. This may be called from any thread."""
        self._cancelled.set()
        self._kill_pip()

    def pip(self, *arguments: str | Path, on_line: Callable[[str], None], **variables: str) -> None:
        """Run pip and log its output. The arguments must not install into this environment."""
        # With its default of five retries, pip takes minutes to give up on a silent network.
        environment = {"PIP_RETRIES": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"} | os.environ
        environment |= {"PATH": toolchains.search_path(), "TMPDIR": str(self.scratch)} | variables
        environment["PYTHONIOENCODING"] = "utf-8"
        lines = []
        self._pip_process = psutil.Popen(
            [sys.executable, "-P", "-m", "pip", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            env=environment,
        )
        with self._pip_process as child, self.log.open("a", buffering=1, encoding="utf-8") as log:
            try:
                self._raise_if_cancelled()
                for line in child.stdout or ():
                    log.write(line)
                    lines.append(line)
                    on_line(line)
            except BaseException:
                self._kill_pip()
                raise
        self._raise_if_cancelled()
        if child.wait():
            output = "".join(lines)
            # pip's last words would be that the package does not exist.
            if "SSLCertVerificationError" in output:
                raise EngineError(
                    "pip does not trust the package index's certificate",
                    "set PIP_CERT, like SSL_CERT_FILE, to a PEM file with your network's CA",
                )
            raise EngineError(first_error(output), f"see {self.log}")

    def _raise_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise Cancelled

    def _kill_pip(self) -> None:
        if not (pip := self._pip_process):
            return
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [pip, *pip.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def first_error(output: str) -> str:
    found = (re.search(rf"(?:^|(?<=[\s/]))(?:{pattern})", output) for pattern in ERROR_PATTERNS)
    error = next(filter(None, found), None)
    return " ".join(error[0].split())[:300] if error else "pip failed"
