"""What steps have cost on this machine, and so how large the next one should be."""

from typing import NamedTuple

# How long reading prompts may make a step: beside running streams, and with none.
SHARED_SECONDS = 0.25
ALONE_SECONDS = 1.0
# Attention is computed in tiles of this many tokens, and smaller chunks are much slower.
TILE = 64
MIN_CHUNK = 16
SMOOTHING = 0.2


class Prices(NamedTuple):
    """What a right guess saves, and what checking any guess costs, in seconds."""

    saving: float
    cost: float


class Pace:
    def __init__(self) -> None:
        # Seconds for each prompt token.
        self._reading = 0.0
        # Seconds for a step without drafts, by the number of streams in it.
        self._plain: dict[int, float] = {}
        # Seconds that each drafted token adds to a step.
        self._drafting = 0.0

    def chunk(self, streams: int) -> int:
        """How many prompt tokens the next step should read."""
        if not self._reading:
            return TILE
        # Where a step is slow anyway, small chunks would only repeat its fixed cost.
        step = self._plain.get(1, 0.0)
        seconds = max(SHARED_SECONDS, 4 * step) if streams else max(ALONE_SECONDS, 20 * step)
        tokens = int(seconds / self._reading)
        if tokens >= TILE // 2 or not streams:
            return max(TILE, tokens - tokens % TILE)
        return max(MIN_CHUNK, tokens)

    def prices(self, streams: int) -> Prices | None:
        if streams not in self._plain:
            return None
        plain = self._plain[streams]
        return Prices(plain / streams, self._drafting or self._reading or plain / 2)

    def record(self, seconds: float, streams: int, drafted: int, read: int) -> None:
        if read >= MIN_CHUNK:
            self._reading = smoothed(self._reading, seconds / (read + streams), 0.5)
        elif read:
            return
        elif drafted and streams in self._plain:
            added = max(seconds - self._plain[streams], 0.0) / drafted
            self._drafting = smoothed(self._drafting, max(added, self._reading))
        elif not drafted:
            self._plain[streams] = smoothed(self._plain.get(streams, 0.0), seconds)
            # Without this drift, one slow step could end drafting, and with it the measuring.
            self._drafting *= 0.998


def smoothed(old: float, new: float, weight: float = SMOOTHING) -> float:
    """A moving average that one stalled step cannot throw far."""
    return old + weight * (min(new, 3 * old) - old) if old else new
