"""Hands a checkpoint's tensors to a converter, and detects missing or unused ones."""

from fireside.runtime.store.convert.source import DTYPE_BYTES, SourceTensor, require
from fireside.runtime.store.convert.writer import OutputTensor


class TensorPool:
    def __init__(self, stored: dict[str, SourceTensor]) -> None:
        self.remaining = dict(stored)

    def take(self, name: str, rope_head_dim: int = 0, keep_f32: bool = False) -> OutputTensor:
        require(name in self.remaining, f"it lacks the tensor {name}")
        stored = self.remaining.pop(name)
        require(stored.dtype in DTYPE_BYTES, f"its weights are stored as {stored.dtype}")
        require(stored.shape and min(stored.shape) > 0, f"its tensor {name} is empty")
        return OutputTensor(stored, rope_head_dim, keep_f32)

    def take_with_bias(self, gguf_name: str, hf_name: str) -> dict[str, OutputTensor]:
        return {
            f"{gguf_name}.{kind}": self.take(f"{hf_name}.{kind}") for kind in ("weight", "bias")
        }

    def strip_prefix(self, prefix: str) -> None:
        """Remove the prefix under which a model with a task head keeps its base model."""
        self.remaining = {
            name.removeprefix(prefix): tensor for name, tensor in self.remaining.items()
        }

    def drop(self, *parts: str) -> None:
        """Discard the tensors whose names contain any of `parts`."""
        self.remaining = {
            n: t for n, t in self.remaining.items() if not any(part in n for part in parts)
        }

    def check_all_taken(self) -> None:
        unused = next(iter(self.remaining), None)
        require(unused is None, f"it has a tensor of unknown use, {unused}")
