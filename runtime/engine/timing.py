"""Moving averages of measured times, from which the engine predicts how long work will take."""


def update_ema(average: float, sample: float, weight: float = 0.3) -> float:
    """Add a sample to an exponential moving average, where an `average` of 0 means no data yet.

    The sample is capped at three times the average, so that one stalled step has little effect.
    """
    return average + weight * (min(sample, 3 * average) - average) if average else sample
