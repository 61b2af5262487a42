"""Measure how much of the processor other programs take, which would spoil a timing."""

import os
import time

import psutil


class ContentionMeter:
    """Counts from its creation. psutil keeps one start for each thread, so meters cannot nest."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._started_at, self._own_cpu_s = time.perf_counter(), time.process_time()
        psutil.cpu_percent()

    def contended_cpus(self) -> float:
        """The logical CPUs that other programs kept busy, or 0 if too few to slow our threads."""
        num_cpus = os.cpu_count() or 1
        own = (time.process_time() - self._own_cpu_s) / (time.perf_counter() - self._started_at)
        others = psutil.cpu_percent() / 100 * num_cpus - own
        # A step waits for its slowest thread, so one shared CPU is enough. Programs on other CPUs
        # compete only for memory bandwidth, and it takes more of them.
        tolerated = min(max(0, num_cpus - self._threads) + 0.5, max(0.5, num_cpus / 4))
        return others if others > tolerated else 0.0
