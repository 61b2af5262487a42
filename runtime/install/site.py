"""What the steps of one set-up share: a scratch folder, a log, pip, and the user who waits."""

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

# Where the first error is looked for, best first: a compiler's own, CMake's, then pip's.
ERRORS = [
    r"[^\s/]+: (?:fatal )?error\b.*|nvcc fatal.*|undefined reference to.*",
    r"CMake Error.*(?:\n {4}.*)*",
    r"ERROR: .*",
]


class Abandoned(Exception):
    """Nobody waits for this set-up any more."""


class Site:
    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter
        self.store = bindings.store()
        self.scratch, self.log = self.store / "scratch", self.store / "setup.log"
        self._abandoned = threading.Event()
        self._child: psutil.Popen | None = None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the store against other set-ups, with an empty scratch folder."""
        self.store.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.store / "lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            self.notify("another command is setting up the engine; waiting for it")
            lock.acquire(cancel_check=self._abandoned.is_set)
        try:
            # A set-up that was killed has left its own.
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir()
            yield
        finally:
            shutil.rmtree(self.scratch, ignore_errors=True)
            lock.release()

    def notify(self, text: str, warning: bool = False) -> None:
        self._go_on()
        self.reporter.notify(text, warning)

    def progress(self, label: str, done: int = 0, total: int = 0) -> None:
        self._go_on()
        self.reporter.progress(label, done, total)

    def abandon(self) -> None:
        """End the set-up from another thread."""
        self._abandoned.set()
        self._end_child()

    def pip(self, *arguments: str | Path, watch: Callable[[str], None], **variables: str) -> None:
        """Run pip, which installs nothing in this environment. `watch` gets each line."""
        # With its usual five, pip takes minutes to give up on a silent network.
        environment = {"PIP_RETRIES": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"} | os.environ
        environment |= {"PATH": toolchains.search_path(), "TMPDIR": str(self.scratch)} | variables
        lines = []
        self._child = psutil.Popen(
            [sys.executable, "-P", "-m", "pip", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=environment,
        )
        with self._child as child, self.log.open("a", buffering=1, encoding="utf-8") as log:
            try:
                self._go_on()
                for line in child.stdout or ():
                    log.write(line)
                    lines.append(line)
                    watch(line)
            except BaseException:
                self._end_child()
                raise
        self._go_on()
        if child.wait():
            raise EngineError(first_error("".join(lines)), f"see {self.log}")

    def _go_on(self) -> None:
        if self._abandoned.is_set():
            raise Abandoned

    def _end_child(self) -> None:
        family: list[psutil.Process] = []
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [self._child, *self._child.children(recursive=True)] if self._child else []
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def first_error(output: str) -> str:
    found = (re.search(rf"(?:^|(?<=[\s/]))(?:{pattern})", output) for pattern in ERRORS)
    error = next(filter(None, found), None)
    return " ".join(error[0].split())[:300] if error else "pip failed"
