"""A run of tokens whose computed state is kept somewhere: in the pool, in RAM or on disk."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fireside.runtime.core.callers import OWNER, Caller


class Scope(NamedTuple):
    """Requests share computed tokens only if they have the same scope.

    An adapter changes the state. A hit on another caller's prompt would confirm a guess at it.
    """

    caller: Caller = OWNER
    adapter: str = ""


class Query(NamedTuple):
    """What a request looks for in the cache, and whose the tokens that it adds will be."""

    tokens: "array[int]"
    scope: Scope = Scope()
    chat_id: str = ""
    # Neither read from the disk nor written to it.
    private: bool = False
    # As in `Job`.
    requested_at: float = 0


@dataclass(eq=False, kw_only=True)
class Prefix:
    tokens: "array[int]" = field(default_factory=lambda: array("q"))
    scope: Scope = field(default_factory=Scope)
    chat_id: str = ""

    def shared(self, tokens: "array[int]", scope: Scope) -> int:
        """How many tokens at the start of `tokens` are held here."""
        return common_length(self.tokens, tokens) if scope == self.scope else 0


@dataclass(eq=False, kw_only=True)
class Snapshot(Prefix):
    """A slot's state, copied out of the pool."""

    state: memoryview
    # Shorter prefixes than this can be resumed only from a checkpoint.
    shortest_resumable: int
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


def resumable(shared: int, shortest_resumable: int, checkpoints: Iterable[int]) -> int:
    """The longest part of `shared` matching tokens from which work can go on."""
    if shared >= shortest_resumable:
        return shared
    return max((length for length in checkpoints if length <= shared), default=0)
