"""A cached prefix in any tier, and how much of a prompt it matches."""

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


class CacheQuery(NamedTuple):
    """A request's tokens to look up, and the labels under which its own will be cached."""

    tokens: "array[int]"
    scope: Scope = Scope()
    chat_id: str = ""
    # If set, the disk tier is neither read nor written.
    memory_only: bool = False
    # As in `Job`.
    requested_at: float = 0


@dataclass(eq=False, kw_only=True)
class Prefix:
    tokens: "array[int]" = field(default_factory=lambda: array("q"))
    scope: Scope = field(default_factory=Scope)
    chat_id: str = ""
    # When a request last released it, by `time.perf_counter`.
    released_at: float = 0

    def match_length(self, tokens: "array[int]", scope: Scope) -> int:
        """Count the leading tokens that match this prefix: none if the scope differs."""
        return common_prefix_length(self.tokens, tokens) if scope == self.scope else 0


@dataclass(eq=False, kw_only=True)
class Snapshot(Prefix):
    """A slot's state, copied from the KV pool to RAM."""

    state: memoryview
    # Prefixes shorter than this can be resumed only from a checkpoint.
    shortest_resumable: int
    checkpoints: dict[int, memoryview]

    @property
    def num_bytes(self) -> int:
        return len(self.state) + sum(map(len, self.checkpoints.values()))


def common_prefix_length(first: "array[int]", second: "array[int]") -> int:
    length = min(len(first), len(second))
    if not length:
        return 0
    differs = np.frombuffer(first, np.int64, length) != np.frombuffer(second, np.int64, length)
    position = int(differs.argmax())
    return position if differs[position] else length


def resumable_length(num_matched: int, shortest_resumable: int, checkpoints: Iterable[int]) -> int:
    """Return the longest length, up to `num_matched`, from which a sequence can resume."""
    if num_matched >= shortest_resumable:
        return num_matched
    return max((length for length in checkpoints if length <= num_matched), default=0)
