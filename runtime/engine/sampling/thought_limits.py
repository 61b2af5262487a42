"""Decide when to cut a thought: at a token or time budget, at a loop, or to fit the answer."""

import math
import time
from typing import NamedTuple

from fireside.runtime.engine.sampling.early_exit import is_pause
from fireside.runtime.engine.sampling.loops import LoopDetector
from fireside.runtime.ipc.jobs import Job
from fireside.templates.events import ThinkingCut
from fireside.templates.prompt import ThinkingConfig


class EffortLimits(NamedTuple):
    max_tokens: float = math.inf
    # The thought ends at a pause where a trial answer is at least this likely.
    min_confidence: float | None = None


# These apply if the chat template ignores the reasoning effort. Higher efforts set no limit.
EFFORT_LIMITS = {
    "minimal": EffortLimits(64),
    "low": EffortLimits(384, 0.95),
    "medium": EffortLimits(1536, 0.99),
}
_TAIL_CHARS = 64


def reserved_answer_tokens(max_tokens: int) -> int:
    """Return how many of a reply's tokens are reserved for its answer."""
    return max(min(max_tokens // 2, 1024), max_tokens // 8)


class ThoughtLimits:
    """Checks one thought against its limits, token by token."""

    def __init__(self, job: Job, thought: ThinkingConfig, reserved_tokens: int) -> None:
        """`reserved_tokens` of the reply are for closing the thought, and for the answer."""
        self._job = job
        self._effort = EFFORT_LIMITS.get(thought.effort or "", EffortLimits())
        self._reserved_tokens = reserved_tokens
        self._loop_detector = LoopDetector()
        self._num_tokens = self._last_trial_at = 0
        self._deadline = math.inf
        # The end of the thought so far.
        self.tail = ""
        # Set from outside: by the user, or by a confident trial answer.
        self.requested_reason: ThinkingCut | None = None

    def add(self, token: int, text: str) -> None:
        if not self._num_tokens and self._job.think_seconds is not None:
            self._deadline = time.perf_counter() + self._job.think_seconds
        self._num_tokens += 1
        self._loop_detector.add(token, text)
        self.tail = (self.tail + text)[-_TAIL_CHARS:]

    def trial_due(self) -> float | None:
        """If a trial answer is due, return the confidence at which it ends the thought."""
        tokens_since_trial = self._num_tokens - self._last_trial_at
        if self._effort.min_confidence and is_pause(self.tail, tokens_since_trial):
            self._last_trial_at = self._num_tokens
            return self._effort.min_confidence
        return None

    def cut_reason(self, tokens_left: int, length_limit_reason: ThinkingCut) -> ThinkingCut | None:
        """Return why the thought must end now, if it must.

        `length_limit_reason` names the limit that `tokens_left` counts down to.
        """
        budget = self._job.think_budget
        if self.requested_reason:
            return self.requested_reason
        if budget is not None and self._num_tokens >= budget:
            return "budget"
        if self._num_tokens >= self._effort.max_tokens:
            return "effort"
        if time.perf_counter() >= self._deadline:
            return "time"
        if self._loop_detector.is_looping:
            return "loop"
        return length_limit_reason if tokens_left <= self._reserved_tokens else None
