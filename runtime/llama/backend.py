"""What the scheduler needs from a model, so that a fake one can test it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]


class Feed(NamedTuple):
    """One slot's share of a step. The last `outputs` of its tokens each give a row of logits."""

    slot: int
    position: int
    tokens: list[int]
    outputs: int


class Tile(Protocol):
    """A piece of an image. In a prompt it stands as `length` copies of a negative token."""

    length: int
    cells: int


class Backend(Protocol):
    """A pool of KV cells, in which each slot holds one sequence of tokens."""

    slots: int
    cells: int
    # The limits of one step.
    max_tokens: int
    max_outputs: int
    # Whether the last tokens fed can be cut off again. A recurrent state cannot.
    rolls_back: bool
    # Whether going further back takes a checkpoint: recurrent states and sliding windows.
    needs_checkpoints: bool

    def use_adapter(self, name: str) -> None:
        """Apply an adapter, or none, to all later steps."""

    def decode(self, feeds: Sequence[Feed]) -> Logits | None:
        """Rows in the feeds' order, valid until the next step; None, and no change, if full."""

    def decode_image(self, slot: int, position: int, image: Tile) -> bool:
        """Encode an image's tile and add it to a slot; False, and no change, if full.

        Raises NoRoom, with no change either, if the tile cannot be encoded.
        """

    def cut(self, slot: int, length: int) -> None:
        """Keep a slot's first `length` tokens: none, or all but a few that were just fed."""

    def reach(self, slot: int) -> int:
        """The shortest prefix of a slot that can be resumed without a checkpoint."""

    def saved_reach(self, length: int) -> int:
        """The `reach` of a slot of this length once it has been saved and restored."""

    def resume(self, source: int, target: int, length: int, checkpoint: memoryview | None) -> bool:
        """Make `target`, which is empty or `source` itself, hold a prefix of `source`.

        The two share cells. Below `reach`, this takes the checkpoint made at `length`. False if the
        pool is full, and `target` must then be cleared.
        """

    def state_size(self, slot: int) -> int:
        """The bytes that `save` would return."""

    def save(self, slot: int, *, checkpoint: bool = False) -> memoryview:
        """A slot's state. A checkpoint is just the part that cannot be rolled back."""

    def restore(self, slot: int, state: memoryview) -> bool:
        """Put a saved state into an empty slot; False if the pool is full."""
