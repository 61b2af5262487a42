"""When a thought must end: its budgets, its effort, the answer's room, or a loop."""

import math
import time
from typing import NamedTuple

from fireside.runtime.engine.sampling.early_exit import is_pause
from fireside.runtime.engine.sampling.loops import LoopDetector
from fireside.runtime.ipc.jobs import Job
from fireside.templates.events import ThinkingCut
from fireside.templates.prompt import Thought


class EffortLimits(NamedTuple):
    max_tokens: float = math.inf
    # The thought ends at a pause where a trial answer is at least this likely.
    min_confidence: float | None = None


# For efforts that the template makes nothing of. Higher ones set no limit.
EFFORT_LIMITS = {
    "minimal": EffortLimits(64),
    "low": EffortLimits(384, 0.95),
    "medium": EffortLimits(1536, 0.99),
}
_TAIL_CHARS = 64


def answer_tokens(max_tokens: int) -> int:
    """How many of a reply's tokens are kept for its answer."""
    return max(min(max_tokens // 2, 1024), max_tokens // 8)


class ThoughtLimits:
    """Follows one reply's thought, token by token."""

    def __init__(self, job: Job, thought: Thought, reserved_tokens: int) -> None:
        """`reserved_tokens` of the reply are for the closing and the answer."""
        self._job = job
        self._effort = EFFORT_LIMITS.get(thought.effort or "", EffortLimits())
        self._reserved_tokens = reserved_tokens
        self._loops = LoopDetector()
        self._tokens = self._last_trial = 0
        self._deadline = math.inf
        # The end of the thought so far.
        self.tail = ""
        # A reason to end it that was found elsewhere.
        self.requested: ThinkingCut | None = None

    def add(self, token: int, text: str) -> None:
        if not self._tokens and self._job.think_seconds is not None:
            self._deadline = time.monotonic() + self._job.think_seconds
        self._tokens += 1
        self._loops.add(token, text)
        self.tail = (self.tail + text)[-_TAIL_CHARS:]

    def trial_due(self) -> float | None:
        """The confidence that would end the thought here, if a trial answer is due."""
        if self._effort.min_confidence and is_pause(self.tail, self._tokens - self._last_trial):
            self._last_trial = self._tokens
            return self._effort.min_confidence
        return None

    def reason(self, room: int, room_limit: ThinkingCut) -> ThinkingCut | None:
        """Why the thought must end now, if it must. `room_limit` is what leaves only `room`."""
        budget = self._job.think_budget
        if self.requested:
            return self.requested
        if budget is not None and self._tokens >= budget:
            return "budget"
        if self._tokens >= self._effort.max_tokens:
            return "effort"
        if time.monotonic() >= self._deadline:
            return "time"
        if self._loops.loops:
            return "loop"
        return room_limit if room <= self._reserved_tokens else None
