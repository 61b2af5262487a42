"""Shows the progress of a pull, and of a set-up that may run beside it, on stderr."""

from typing import Self

from fireside.cli.terminal import progress
from fireside.cli.terminal.output import note, warn
from fireside.runtime.core.units import size


class PullReporter:
    """Prints a line for each step, and on a terminal a bar that counts its bytes."""

    def __init__(self) -> None:
        self._label = ""

    def notify(self, text: str, warning: bool = False) -> None:
        (warn if warning else note)(text)

    def progress(self, label: str, done: int = 0, total: int = 0) -> None:
        if label != self._label:
            self._label = label
            resuming = f", resuming at {size(done)}" if done else ""
            note(f"{label} ({size(total)}{resuming})")
        progress.show("", done, total, "bytes")


class SetupReporter:
    """On a terminal, draws a bar below the pull's. Elsewhere, prints a line for every 10%."""

    def __init__(self) -> None:
        self._label, self._percent = "", 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        progress.end_below()

    def notify(self, text: str, warning: bool = False) -> None:
        with progress.suspend():
            (warn if warning else note)(text)

    def progress(self, label: str, done: int = 0, total: int = 0) -> None:
        previous = self._percent if label == self._label else 0
        self._label, self._percent = label, 100 * done // total if total else 0
        if progress.is_terminal():
            progress.show_below(label, done, total or None)
        elif self._percent // 10 > previous // 10:
            note(f"{label[0].lower()}{label[1:]}: {self._percent}%")
