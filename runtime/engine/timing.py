"""Averages of measured times, from which the engine predicts how long work will take."""

from statistics import median_low

NUM_SAMPLES = 5


class StepTime:
    """The usual time of one kind of step, which is not run again if it looks too slow.

    So no single sample may decide it. The first one is often the slowest, since that step builds a
    graph and touches new pages.
    """

    def __init__(self) -> None:
        self._samples: list[float] = []
        # The median of the last few samples, or 0 until there are two.
        self.seconds = 0.0

    def add(self, sample_s: float) -> None:
        self._samples = [*self._samples[1 - NUM_SAMPLES :], sample_s]
        if len(self._samples) > 1:
            self.seconds = median_low(self._samples)

    def scale(self, factor: float) -> None:
        self._samples = [factor * sample_s for sample_s in self._samples]
        self.seconds *= factor


def update_ema(average: float, sample: float, weight: float = 0.3) -> float:
    """Add a sample to an exponential moving average, where an `average` of 0 means no data yet.

    The sample is capped at three times the average, so that one stalled step has little effect.
    """
    return average + weight * (min(sample, 3 * average) - average) if average else sample
