"""What steps have cost on this machine, and so how large the next one should be."""

import numpy as np

# How long reading prompts may make a step: beside running streams, and with none.
SHARED_SECONDS = 0.25
ALONE_SECONDS = 1.0
# Attention is computed in tiles of this many tokens, and smaller chunks are slower.
TILE = 64
MIN_CHUNK = 16
# Sizes that are not being measured drift cheaper, or one slow step could rule them out for ever.
DRIFT = 0.9995


class Pace:
    def __init__(self) -> None:
        # Seconds for each prompt token.
        self._reading = 0.0
        # The same by the size of the step, for sizes that are whole tiles.
        self._rates: dict[int, float] = {}
        # Seconds for a step that reads no prompt, by its number of tokens. This is far from a
        # straight line: on some CPUs two tokens cost three times one, and eight less than seven.
        self._steps: dict[int, float] = {}

    def chunk(self, streams: int) -> int:
        """How many prompt tokens the next step should read."""
        if not self._reading:
            return TILE
        # Where a step is slow anyway, small chunks would only repeat its fixed cost.
        step = self._steps.get(1, 0.0)
        seconds = max(SHARED_SECONDS, 4 * step) if streams else max(ALONE_SECONDS, 20 * step)
        tokens = int(seconds / self._reading)
        if tokens >= TILE // 2 or not streams:
            return max(TILE if streams else self._efficient(), tokens - tokens % TILE)
        return max(MIN_CHUNK, tokens)

    def costs(self, streams: int, most: int) -> list[float] | None:
        """Seconds for a step of each size up to `most`, once these streams' own has been seen."""
        if streams not in self._steps:
            return None
        sizes = sorted(self._steps)
        seconds = [self._steps[size] for size in sizes]
        # Past the largest size seen, hope for the speed of reading, so that it gets tried.
        slope = self._reading or seconds[-1] / sizes[-1] / 4
        curve = np.interp(
            range(most + 1), [*sizes, sizes[-1] + most], [*seconds, seconds[-1] + slope * most]
        )
        costs: list[float] = curve.tolist()
        return costs

    def record(self, seconds: float, size: int, read: int) -> None:
        """Note a step of `size` tokens, of which `read` were a prompt's."""
        if read >= MIN_CHUNK:
            self._reading = smoothed(self._reading, seconds / size, 0.5)
            if not size % TILE:
                self._rates[size] = smoothed(self._rates.get(size, 0.0), seconds / size, 0.5)
        elif not read:
            self._steps = {other: cost * DRIFT for other, cost in self._steps.items()}
            self._steps[size] = smoothed(self._steps.get(size, 0.0), seconds)

    def _efficient(self) -> int:
        """The chunk past which doubling gains little, or one that has yet to be tried.

        With some layers on the CPU, each step that reads first sends their weights to the GPU.
        """
        size = TILE
        while self._rates.get(2 * size, 0.0) < 0.75 * self._rates.get(size, 0.0):
            size *= 2
        return size


def smoothed(old: float, new: float, weight: float = 0.3) -> float:
    """A moving average that one stalled step cannot throw far."""
    return old + weight * (min(new, 3 * old) - old) if old else new
