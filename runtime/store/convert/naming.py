"""Gives a repository's tensors their GGUF names, and notices any that are missing or left over."""

from fireside.runtime.store.convert.source import WIDTHS, Stored, require
from fireside.runtime.store.convert.writer import Tensor


class Tensors:
    def __init__(self, stored: dict[str, Stored]) -> None:
        self.left = dict(stored)

    def take(self, name: str, head_rows: int = 0, exact: bool = False) -> Tensor:
        require(name in self.left, f"it lacks the tensor {name}")
        stored = self.left.pop(name)
        require(stored.dtype in WIDTHS, f"its weights are stored as {stored.dtype}")
        require(stored.shape and min(stored.shape) > 0, f"its tensor {name} is empty")
        return Tensor(stored, head_rows, exact)

    def with_bias(self, ours: str, theirs: str) -> dict[str, Tensor]:
        return {f"{ours}.{kind}": self.take(f"{theirs}.{kind}") for kind in ("weight", "bias")}

    def strip(self, prefix: str) -> None:
        """A model with a head keeps its body's tensors under a prefix."""
        self.left = {name.removeprefix(prefix): tensor for name, tensor in self.left.items()}

    def drop(self, *parts: str) -> None:
        """Forget the tensors that inference does not use, by a part of their names."""
        self.left = {n: t for n, t in self.left.items() if not any(part in n for part in parts)}

    def check_all_taken(self) -> None:
        require(not self.left, f"it has a tensor of unknown use, {next(iter(self.left), '')}")
