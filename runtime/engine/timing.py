"""Averages of measured times, from which the engine predicts what work will cost."""


def smoothed(old: float, new: float, weight: float = 0.3) -> float:
    """A moving average that one stalled step cannot throw far. An `old` of 0 means no data yet."""
    return old + weight * (min(new, 3 * old) - old) if old else new
