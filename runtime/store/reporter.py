"""What a pull tells its user."""

from typing import Protocol


class Reporter(Protocol):
    def say(self, text: str) -> None: ...

    def start(self, label: str, total: int, done: int = 0) -> None:
        """A step of `total` bytes begins, and the one before it is over."""

    def advance(self, count: int) -> None: ...
