"""Watch decode steps for a model that runs much slower than the machine allows."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from fireside.runtime.core.status import Slowdown
from fireside.runtime.placement.contention import ContentionMeter
from fireside.runtime.placement.diagnosis import SlowRun

# A model is judged after a run of slow steps that is at least this long, with no other among them.
MIN_STEPS, MIN_DURATION_S = 4, 1.5
# The wait after a run that had no known cause. It doubles each time, since a run has no drafts.
FIRST_RETRY_DELAY_S = 5.0


class SlowdownMonitor:
    """Takes the times of steps that decode a single token, and has long slow runs diagnosed."""

    def __init__(
        self,
        slow_step_s: float,
        max_cells: int,
        threads: int,
        diagnose: Callable[[SlowRun], Slowdown | None],
    ) -> None:
        """Past `max_cells` tokens of context, attention adds too much to a step to judge it."""
        self.slowdown: Slowdown | None = None
        self._slow_step_s, self._max_cells = slow_step_s, max_cells
        self._threads, self._diagnose = threads, diagnose
        self._times_s: list[float] = []
        self._meter: ContentionMeter | None = None
        self._started_at = self._paused_until = 0.0
        self._disk_read_bytes = 0
        self._retry_delay_s = FIRST_RETRY_DELAY_S
        self._contended_since: float | None = None

    @property
    def in_slow_run(self) -> bool:
        return self._meter is not None

    def is_quick(self, elapsed_s: float) -> bool:
        return elapsed_s < self._slow_step_s

    def record(self, elapsed_s: float, num_cells: int) -> None:
        now = time.perf_counter()
        if self.is_quick(elapsed_s):
            self.slowdown = self._contended_since = None
            self.interrupt()
        elif self.slowdown or now < self._paused_until or num_cells > self._max_cells:
            self.interrupt()
        elif self._meter is None:
            self._meter, self._started_at = ContentionMeter(self._threads), now
            self._disk_read_bytes = _disk_read_bytes()
        else:
            self._times_s.append(elapsed_s)
            if len(self._times_s) >= MIN_STEPS and sum(self._times_s) >= MIN_DURATION_S:
                self._judge(self._meter.contended_cpus(), now)

    def interrupt(self) -> None:
        """End the run, so that what the machine does next is not counted in it."""
        self._meter = None
        self._times_s.clear()

    def _judge(self, contended_cpus: float, now: float) -> None:
        read_rate = (_disk_read_bytes() - self._disk_read_bytes) / (now - self._started_at)
        step_s = statistics.median(self._times_s)
        self._contended_since = (self._contended_since or now) if contended_cpus else None
        contended_s = now - (self._contended_since or now)
        self.slowdown = self._diagnose(SlowRun(step_s, contended_cpus, contended_s, read_rate))
        self._paused_until = now + self._retry_delay_s
        self._retry_delay_s *= 2
        self.interrupt()


def _disk_read_bytes() -> int:
    # A sandbox may hide the disks, and that must not end the engine.
    with suppress(OSError, NotImplementedError):
        if counters := psutil.disk_io_counters():
            return counters.read_bytes
    return 0
