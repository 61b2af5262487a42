"""Setting up the engine when a command first needs it, alone or beside a model's download."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fireside.cli.terminal import progress
from fireside.cli.terminal.reporters import SetupReporter
from fireside.runtime.core import bindings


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

    with SetupReporter() as reporter, ThreadPoolExecutor(1) as thread:
        site = Site(reporter)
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
