"""The slots of the KV pool: what each holds, and how many cells they use together."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from fireside.runtime.engine.cache.prefix import Prefix

_run_ids = itertools.count()


@dataclass(eq=False, kw_only=True)
class Slot(Prefix):
    """The mirror of one of the backend's sequences."""

    id: int
    busy: bool = False
    # From the `CacheQuery` that last acquired it.
    memory_only: bool = False
    requested_at: float = 0
    # When it was last released, on a clock that counts releases.
    last_used: int = 0
    # Saved recurrent or sliding-window states, by the length at which each was taken.
    checkpoints: dict[int, memoryview] = field(default_factory=dict)
    # The length at which the running sequence's temporary checkpoint was taken, or 0.
    temporary_checkpoint: int = 0
    # At most how many times other slots' cells interrupt its own in the pool.
    num_gaps: int = 0
    # The cells come in runs, and a slot that forks from another starts a new one. This maps each
    # run's first position to its id, so that cells which slots share are counted once.
    _runs: dict[int, int] = field(default_factory=dict)

    def fork_from(self, source: "Slot", length: int) -> None:
        """Share the cells of the first `length` tokens of `source`, which may be this slot."""
        self.tokens = source.tokens[:length]
        self.num_gaps = min(source.num_gaps, length)
        self.checkpoints = {at: state for at, state in source.checkpoints.items() if at <= length}
        self._runs = {start: run for start, run in source._runs.items() if start < length}
        self._runs[length] = next(_run_ids)

    def runs(self) -> Iterable[tuple[int, int]]:
        """Yield the id and length of each run of cells."""
        ends = [*self._runs, len(self.tokens)][1:]
        return (
            (run, end - start) for (start, run), end in zip(self._runs.items(), ends, strict=True)
        )


def count_cells(slots: Iterable[Slot]) -> int:
    """Count the cells that these slots use, and shared ones only once."""
    lengths: dict[int, int] = {}
    for slot in slots:
        for run, length in slot.runs():
            lengths[run] = max(length, lengths.get(run, 0))
    return sum(lengths.values())
