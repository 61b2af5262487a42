"""Name the cause of a model's slow steps, and the command that mends it.

A cause counts only if the steps are much slower than they would be without it. A slowdown of no
known cause is not reported: a quant that is costly to compute is slow too, and is no fault.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fireside.runtime.core import hardware
from fireside.runtime.core.status import Slowdown
from fireside.runtime.core.units import plural
from fireside.runtime.ipc.plan import Plan
from fireside.runtime.placement.speed import round_speed

# How many times longer than predicted a step must take. The least is just beyond a prediction's
# error, and is for causes that are certain to cost speed. GPUs' predictions are the least sure.
SLOW, VERY_SLOW, VERY_SLOW_ON_GPU = 1.5, 2, 4
# Reading the disk this fast while RAM is nearly full is paging.
PAGING_BYTES_PER_S, FULL_RAM_FRACTION = 10**7, 0.9
# Other programs' load is worth a word only once it has lasted this long.
MIN_CONTENTION_S = 60


class SlowRun(NamedTuple):
    """What was measured during a run of slow steps."""

    step_s: float
    # As from `ContentionMeter`.
    contended_cpus: float = 0.0
    # For how long every run has been contended, with no quick step between them.
    contended_s: float = 0.0
    # By the whole machine.
    disk_read_bytes_per_s: float = 0.0


class Cause(NamedTuple):
    name: str
    # The time of a step without this cause, and how many times that a real step must take.
    expected_s: float
    factor: float
    # What is wrong, and what to do.
    text: str

    @property
    def slow_step_s(self) -> float:
        return self.expected_s * self.factor


@dataclass
class Diagnosis:
    model_name: str
    plan: Plan
    # The predicted time of a step under `plan`, with the default threads.
    expected_s: float
    # The causes that the load has found in the options and the engine.
    suspects: list[Cause]
    # Names a GPU of the plan whose memory is full now, if there is one.
    find_full_gpu: Callable[[], str | None]

    @property
    def slow_step_s(self) -> float:
        """The time under which a step is too quick for any cause to count."""
        return min([SLOW * self.expected_s, *(cause.slow_step_s for cause in self.suspects)])

    def __call__(self, run: SlowRun) -> Slowdown | None:
        causes = [cause for cause in self._causes(run) if run.step_s > cause.slow_step_s]
        if not causes:
            return None
        cause = causes[0]
        actual, allowed = round_speed(1 / run.step_s), round_speed(1 / cause.expected_s)
        figures = f"runs at {actual:g} tok/s, and this machine allows about {allowed:g}"
        return Slowdown(cause.name, f"{self.model_name} {figures}: {cause.text}")

    def _causes(self, run: SlowRun) -> Iterator[Cause]:
        """Yield what may explain the run, the likeliest first."""
        threads, cores = self.plan.threads, hardware.num_cores()
        uses_cpu = self.plan.uses_cpu
        if uses_cpu and _is_paging(run):
            text = (
                "RAM is full, so its weights are read from disk. Close other programs, "
                "or run `fireside stop` to have it fitted to the memory that is left"
            )
            yield Cause("paging", self.expected_s, VERY_SLOW, text)
        if run.contended_cpus:
            # The times then say nothing of any other cause.
            free_cores = max(1, min(cores, threads) - math.ceil(run.contended_cpus))
            if uses_cpu and run.contended_s > MIN_CONTENTION_S and free_cores < threads:
                text = (
                    "other programs keep the processor busy, and its threads wait for each other. "
                    f"Close them, or pass --threads {free_cores}"
                )
                yield Cause("contention", self.expected_s, VERY_SLOW, text)
            return
        text = f"it has {plural(threads, 'thread')} for {plural(cores, 'core')}"
        text += f". Pass --threads {cores}"
        if uses_cpu and threads > cores:
            yield Cause("threads", self.expected_s, VERY_SLOW, text)
        if uses_cpu and threads <= cores / SLOW:
            yield Cause("threads", self.expected_s, SLOW, text)
        yield from self.suspects
        if self.plan.devices and (gpu := self.find_full_gpu()):
            text = (
                f"{gpu} is full, so its driver may have moved part of the model to shared memory. "
                "Close other programs that use it, or run `fireside stop` and pass a smaller --ctx"
            )
            yield Cause("spill", self.expected_s, VERY_SLOW_ON_GPU, text)


def _is_paging(run: SlowRun) -> bool:
    if run.disk_read_bytes_per_s < PAGING_BYTES_PER_S:
        return False
    return hardware.free_memory() < (1 - FULL_RAM_FRACTION) * hardware.total_memory()
