"""The slots of the KV pool: what each holds, and how many cells they use between them."""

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
    # These two are those of the last request that it was lent to.
    private: bool = False
    requested_at: float = 0
    # When it was last used, counted in requests.
    used: int = 0
    checkpoints: dict[int, memoryview] = field(default_factory=dict)
    # The length at which its borrower's temporary checkpoint lies, or 0.
    temporary_checkpoint: int = 0
    # The cells come in runs, and a slot that forks from another starts a new one. This maps each
    # run's first position to its id, so that cells which slots share are counted once.
    _runs: dict[int, int] = field(default_factory=dict)

    def become(self, source: "Slot", length: int) -> None:
        """Hold the first `length` tokens of `source`, which may be this slot, in its cells."""
        self.tokens = source.tokens[:length]
        self.checkpoints = {at: state for at, state in source.checkpoints.items() if at <= length}
        self._runs = {start: run for start, run in source._runs.items() if start < length}
        self._runs[length] = next(_run_ids)

    def runs(self) -> Iterable[tuple[int, int]]:
        """The id and length of each run."""
        ends = [*self._runs, len(self.tokens)][1:]
        return (
            (run, end - start) for (start, run), end in zip(self._runs.items(), ends, strict=True)
        )


def cells(slots: Iterable[Slot]) -> int:
    """The cells that these slots use, counting shared ones once."""
    lengths: dict[int, int] = {}
    for slot in slots:
        for run, length in slot.runs():
            lengths[run] = max(length, lengths.get(run, 0))
    return sum(lengths.values())
