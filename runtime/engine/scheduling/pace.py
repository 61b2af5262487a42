"""What steps have cost on this machine, and so how large the next one should be."""

from collections import defaultdict

import numpy as np

from fireside.runtime.engine.timing import smoothed

# How long prefill may make a step: beside running streams, and with none.
SHARED_SECONDS = 0.25
ALONE_SECONDS = 1.0
# Attention is computed in tiles of this many tokens, and smaller chunks are slower.
TILE = 64
MIN_CHUNK = 16
# Sizes that are not being measured drift cheaper, or one slow step could rule them out for ever.
DRIFT = 0.9995
# A plain step that takes less than this share of its usual time has a much shorter context.
STALE = 0.6


class Pace:
    def __init__(self) -> None:
        # Seconds for each prompt token.
        self._prefill = 0.0
        # The same by the size of the step, for sizes that are whole tiles.
        self._rates: dict[int, float] = {}
        # Seconds for a decode step, by its number of streams and then of tokens. This is far from
        # a straight line: on some CPUs two tokens cost three times one, and eight less than seven.
        self._steps: defaultdict[int, dict[int, float]] = defaultdict(dict)

    def chunk(self, streams: int) -> int:
        """How many prompt tokens the next step should prefill."""
        if not self._prefill:
            return TILE
        # Where a step is slow anyway, small chunks would only repeat its fixed cost.
        step = self._steps[1].get(1, 0.0)
        seconds = max(SHARED_SECONDS, 4 * step) if streams else max(ALONE_SECONDS, 20 * step)
        tokens = int(seconds / self._prefill)
        if tokens >= TILE // 2 or not streams:
            return max(TILE if streams else self._efficient(), tokens - tokens % TILE)
        return max(MIN_CHUNK, tokens)

    def costs(self, streams: int, most: int) -> list[float]:
        """Seconds for a step of each size up to `most`; none until a plain one has been timed."""
        steps = self._steps[streams]
        if streams not in steps:
            return []
        sizes = sorted(steps)
        seconds = [steps[size] for size in sizes]
        # Past the largest size seen, hope for the speed of prefill, so that it gets tried.
        end = seconds[-1] + self.token(streams) * most
        curve = np.interp(range(most + 1), [*sizes, sizes[-1] + most], [*seconds, end])
        costs: list[float] = curve.tolist()
        return costs

    def token(self, streams: int) -> float:
        """The least that one more token is likely to add to a step."""
        share = self._steps[streams].get(streams, 0.0) / streams
        # A short prompt's rate is mostly its step's fixed cost, which more tokens do not repeat.
        return min(self._prefill or share, share / 8 if streams == 1 else share / 2)

    def bare_pass(self, streams: int) -> float:
        """What a pass over the weights costs, apart from its tokens."""
        return self._steps[streams].get(streams, 0.0) - streams * self.token(streams)

    def record_prefill(self, seconds: float, size: int, prefilled: int) -> None:
        """Note a step of `size` tokens, of which `prefilled` were a prompt's."""
        if prefilled >= MIN_CHUNK:
            self._prefill = smoothed(self._prefill, seconds / size, 0.5)
            if not size % TILE:
                self._rates[size] = smoothed(self._rates.get(size, 0.0), seconds / size, 0.5)

    def record_decode(self, seconds: float, size: int, streams: int, passes: int = 1) -> None:
        """Note a step with no prefill, as if it had been a single pass."""
        steps = self._steps[streams]
        seconds = max(seconds / passes, seconds - (passes - 1) * self.bare_pass(streams))
        if size == streams and seconds < STALE * steps.get(size, 0.0):
            steps.clear()
        for other in steps:
            steps[other] *= DRIFT
        steps[size] = smoothed(steps.get(size, 0.0), seconds)

    def _efficient(self) -> int:
        """The chunk past which doubling gains little, or one that has yet to be tried.

        With some layers on the CPU, each prefill step first sends their weights to the GPU.
        """
        size = TILE
        while self._rates.get(2 * size, 0.0) < 0.75 * self._rates.get(size, 0.0):
            size *= 2
        return size
