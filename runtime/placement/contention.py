"""Measure how much of the processor other programs take, which would spoil a timing."""

import sys
import time

import psutil


class ContentionMeter:
    """Counts from its creation. psutil keeps one start for each thread, so meters cannot nest."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._started_at, self._own_cpu_s = time.perf_counter(), time.process_time()
        psutil.cpu_percent(percpu=True)

    def contended_cpus(self) -> float:
        """How many of our threads' cores other programs took, or 0 if too few to slow them."""
        percents = psutil.cpu_percent(percpu=True)
        cpus_per_core = len(percents) / (psutil.cpu_count(logical=False) or len(percents))
        if sys.platform != "darwin":
            allowed = psutil.Process().cpu_affinity()
            percents = [percent for cpu, percent in enumerate(percents) if cpu in allowed]
        own = (time.process_time() - self._own_cpu_s) / (time.perf_counter() - self._started_at)
        spare_cores = max(0, len(percents) / cpus_per_core - self._threads)
        taken = sum(percents) / 100 - own - spare_cores
        # A step waits for its slowest thread, so one shared CPU is enough. A program on a core's
        # other logical CPU slows it less, and it takes more of them.
        tolerated = max(0.5, self._threads * (cpus_per_core - 1) / 2)
        return taken if taken > tolerated else 0.0
