"""The `fireside` entry point: prepare the process, and run the root command."""

import gc
import io
import os
import sys

# Above what the imports allocate, so that a short command never runs the garbage collector.
GC_THRESHOLD = 200_000


def main() -> None:
    gc.set_threshold(GC_THRESHOLD)
    from fireside.cli.root import run
    from fireside.runtime.core import system

    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115, PTH123
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115, PTH123
    system.prepare_streams()
    # A model may write any character, whatever the locale.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    if os.environ.get("_FIRESIDE_COMPLETE") == "complete_bash":
        from fireside.cli.terminal.bash_completion import complete

        complete(run)
        return
    status = run()
    # Frozen objects are left out of the collections that Python runs as it exits.
    gc.freeze()
    sys.exit(status)
