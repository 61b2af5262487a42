"""Sets up the bindings when a command first needs them, alone or beside a model's download."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from fireside.cli.terminal import progress
from fireside.cli.terminal.reporters import SetupReporter
from fireside.runtime.core import bindings, waiting
from fireside.runtime.kernels import build


def ensure_bindings() -> None:
    if not bindings.find():
        with setup_in_background():
            pass
    bindings.require()
    # Models run without our kernels, so a cache that cannot be used must not stop the command.
    with suppress(OSError):
        if build.due_build() or build.has_zig_scratch():
            from fireside.runtime.install import zig

            zig.build_in_background(SetupReporter())


@contextmanager
def setup_in_background() -> Iterator[Callable[[], None]]:
    """Set up any missing bindings while the block runs, and wait for them at its end.

    Yields a function with which the block can wait for them earlier.
    """
    if bindings.find():
        yield lambda: None
        return
    from concurrent.futures import ThreadPoolExecutor

    from fireside.runtime.install.context import BuildContext
    from fireside.runtime.install.setup import Installer

    with SetupReporter() as reporter, ThreadPoolExecutor(1) as executor:
        context = BuildContext(reporter)
        future = executor.submit(Installer(context).install_if_missing)

        def wait() -> None:
            # Drop the finished pull's bar, and keep the set-up's.
            progress.clear()
            progress.redraw()
            waiting.result(future)

        try:
            yield wait
            wait()
        finally:
            context.cancel()
