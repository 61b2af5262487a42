"""What a pull needs of its caller: a way to tell the user, and the engine's quantizer."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol


class Reporter(Protocol):
    def say(self, text: str) -> None: ...

    def start(self, label: str, total: int, done: int = 0) -> None:
        """A step of `total` bytes begins, and the one before it is over."""

    def advance(self, count: int) -> None: ...


# Takes an unquantized GGUF file, the file to write, and the quant.
Quantize = Callable[[Path, Path, str, Reporter], None]
