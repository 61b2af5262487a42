"""What the scheduler needs from a model, so that a fake one can test it."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
# The tokens so far of each stream, by its slot.
Streams = dict[int, "array[int]"]


class Wanted(NamedTuple):
    """What will be read of a step: each row's `best` tokens, and all of the rows in `whole`."""

    best: int
    whole: Sequence[int] = ()


class Shortlist(NamedTuple):
    """What was `Wanted`, from a device for which that is cheaper than to send whole rows."""

    # Each row's best tokens, in no order, and their logits.
    tokens: NDArray[np.int32]
    logits: Logits
    whole: dict[int, Logits]


Rows = Logits | Shortlist
# What a drafter reads: the best token, and its lead over the next.
BEST_TWO = Wanted(2)


class Feed(NamedTuple):
    """One slot's share of a step. The last `outputs` of its tokens each give a row of logits."""

    slot: int
    position: int
    tokens: list[int]
    outputs: int

    @property
    def draft(self) -> list[int]:
        """The tokens at the end that are only drafted. The row before each says if it is right."""
        return self.tokens[1 - self.outputs :] if self.outputs > 1 else []


class Tile(Protocol):
    """A piece of an image. In a prompt it stands as `length` copies of a negative token."""

    # The positions that it advances, and the KV cells that it takes, which under M-RoPE are more.
    length: int
    cells: int


class Backend(Protocol):
    """A pool of KV cells, in which each slot holds one sequence of tokens."""

    slots: int
    cells: int
    # The limits of one step.
    max_tokens: int
    max_outputs: int
    # A recurrent state can take back only `undo` draft tokens, and only from a feed of no more
    # than that after its first. Other caches can take back any.
    recurrent: bool
    undo: int
    # Whether going further back takes a checkpoint: recurrent states and sliding windows.
    needs_checkpoints: bool

    def use_adapter(self, name: str) -> None:
        """Apply an adapter, or none, to all later steps."""

    def decode(self, feeds: Sequence[Feed], wanted: Wanted | None = None) -> Rows | None:
        """Rows in the feeds' order, valid until the next step; None, and no change, if full.

        Without `wanted` they are always whole.
        """

    def decode_image(self, slot: int, position: int, image: Tile) -> bool:
        """Encode an image's tile and add it to a slot; False, and no change, if full.

        Raises NoRoom, with no change either, if the tile cannot be encoded.
        """

    def cut(self, slot: int, length: int) -> int:
        """Keep a slot's first `length` tokens: none, or all but some of a draft that was just fed.

        Returns how many are kept. Past `undo`, a recurrent state keeps nothing of that feed.
        """

    def shortest_resumable(self, slot: int) -> int:
        """The length of a slot's shortest prefix that can be resumed without a checkpoint."""

    def shortest_resumable_saved(self, length: int) -> int:
        """The same for a slot of this length once it has been saved and restored."""

    def resume(self, source: int, target: int, length: int, checkpoint: memoryview | None) -> bool:
        """Make `target`, which is empty or `source` itself, hold a prefix of `source`.

        The two share cells. Below `shortest_resumable`, this takes the checkpoint made at
        `length`. False if the pool is full, and `target` must then be cleared.
        """

    def state_size(self, slot: int) -> int:
        """The bytes that `save` would return."""

    def save(self, slot: int, *, checkpoint: bool = False) -> memoryview:
        """A slot's state. A checkpoint is just the part that cannot be rolled back."""

    def restore(self, slot: int, state: memoryview) -> bool:
        """Put a saved state into an empty slot; False if the pool is full."""


class Predictor(Protocol):
    """A cheap model of what a back end will say next, with the same slots.

    It gives a row for each stream, in their order, or None if it has run out of room.
    """

    def lags(self, streams: Streams) -> dict[int, int]:
        """For each slot that it can serve, how many of the stream's tokens it has yet to see."""

    def predict(self, streams: Streams) -> Rows | None:
        """Catch up with these streams, and give the logits of the token after each."""

    def extend(self, tokens: dict[int, int]) -> Rows | None:
        """Go on by one draft token in each of the streams that were last predicted."""

    def forget(self, slot: int) -> None:
        """Drop what it holds of a slot's earlier streams, beyond what the back end holds."""

    def keep_up(self, wanted: bool) -> None:
        """Whether to spend time on following prompts, so as to be ready for their replies."""
