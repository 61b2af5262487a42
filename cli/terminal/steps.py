"""How a pull is going, on stderr: a line for each step, and on a terminal its bar."""

from fireside.cli.terminal import progress
from fireside.cli.terminal.output import note
from fireside.runtime.core.units import size


class Steps:
    def __init__(self) -> None:
        self.done = self.total = 0

    def say(self, text: str) -> None:
        note(text)

    def start(self, label: str, total: int, done: int = 0) -> None:
        note(f"{label} ({size(total)}{f', resuming at {size(done)}' if done else ''})")
        self.done, self.total = done, total
        self.advance(0)

    def advance(self, count: int) -> None:
        self.done += count
        progress.show("", self.done, self.total, "bytes")
