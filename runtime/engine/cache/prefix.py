"""A run of tokens whose computed state is kept somewhere: in the pool, in RAM or on disk."""

from array import array
from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False, kw_only=True)
class Prefix:
    tokens: "array[int]" = field(default_factory=lambda: array("q"))
    # States computed under different adapters never match.
    adapter: str = ""
    chat_id: str = ""
    # Kept off the disk.
    private: bool = False

    def shared(self, tokens: "array[int]", adapter: str) -> int:
        """How many tokens at the start of `tokens` are held here."""
        return common_length(self.tokens, tokens) if adapter == self.adapter else 0


@dataclass(eq=False, kw_only=True)
class Snapshot(Prefix):
    """A slot's state, copied out of the pool."""

    state: memoryview
    reach: int
    checkpoints: dict[int, memoryview]

    @property
    def size(self) -> int:
        return len(self.state) + sum(map(len, self.checkpoints.values()))


def common_length(first: "array[int]", second: "array[int]") -> int:
    length = min(len(first), len(second))
    if not length:
        return 0
    differs = np.frombuffer(first, np.int64, length) != np.frombuffer(second, np.int64, length)
    place = int(differs.argmax())
    return place if differs[place] else length


def resumable(shared: int, reach: int, checkpoints: "dict[int, memoryview] | list[int]") -> int:
    """The longest part of `shared` matching tokens from which work can go on."""
    if shared >= reach:
        return shared
    return max((length for length in checkpoints if length <= shared), default=0)
