"""How long work, such as a pull or a build, reports to the user."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol


class Reporter(Protocol):
    def notify(self, text: str, warning: bool = False) -> None: ...

    def progress(self, label: str, done: int = 0, total: int = 0) -> None:
        """Report on the current step. A new label starts a new step; a total of 0 is unknown."""


# Quantizes with llama.cpp. Takes an unquantized GGUF file, the file to write, and the quant.
Quantize = Callable[[Path, Path, str, Reporter], None]
