"""Setting up the engine when a command first needs it, alone or beside a model's download."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fireside.cli.terminal import progress
from fireside.cli.terminal.output import note, tell
from fireside.runtime.core import bindings
from fireside.templates.events import Notice


class SetupDisplay:
    """On a terminal a line below any other bar; elsewhere a message for each tenth."""

    def __init__(self) -> None:
        self._label, self._done, self._total = "", 0, 0

    def tell(self, notice: Notice) -> None:
        with progress.aside():
            tell(notice)

    def progress(self, label: str, done: int = 0, total: int = 0) -> None:
        before = self._percent() if label == self._label else 0
        self._label, self._done, self._total = label, done, total
        if progress.is_terminal():
            progress.show_below(label, done, total or None)
        elif self._percent() // 10 > before // 10:
            note(f"{label[0].lower()}{label[1:]}: {self._percent()}%")

    def _percent(self) -> int:
        return 100 * self._done // self._total if self._total else 0


@contextmanager
def displayed() -> Iterator[SetupDisplay]:
    try:
        yield SetupDisplay()
    finally:
        progress.end_below()


def ensure_engine() -> None:
    if not bindings.find():
        with engine_meanwhile():
            pass
    bindings.require()


@contextmanager
def engine_meanwhile() -> Iterator[Callable[[], None]]:
    """If there is no engine, set one up while the block runs, and wait for it at the end.

    It gives a function that waits for the engine sooner.
    """
    if bindings.find():
        yield lambda: None
        return
    from concurrent.futures import ThreadPoolExecutor

    from fireside.runtime.install.setup import Installer
    from fireside.runtime.install.site import Site

    with displayed() as display, ThreadPoolExecutor(1) as thread:
        site = Site(display)
        done = thread.submit(Installer(site).install_if_missing)

        def wait() -> None:
            progress.clear()
            progress.redraw()
            done.result()

        try:
            yield wait
            wait()
        finally:
            site.abandon()
