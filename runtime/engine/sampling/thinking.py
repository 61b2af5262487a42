"""When a thought must end, and the words that end it."""

import math
import time
from typing import NamedTuple

from fireside.runtime.engine.sampling.lookahead import Lookahead
from fireside.runtime.engine.sampling.loops import LoopDetector
from fireside.runtime.engine.sampling.sampler import log_softmax
from fireside.runtime.ipc.jobs import Job
from fireside.templates.events import ThinkingCut
from fireside.templates.prompt import Thought


class Effort(NamedTuple):
    max_tokens: float = math.inf
    # The thought ends at a pause where a trial answer is at least this likely.
    min_confidence: float | None = None


# For templates that have no efforts of their own. Higher ones set no limit.
EFFORTS = {
    "minimal": Effort(64),
    "low": Effort(384, 0.9),
    "medium": Effort(1536, 0.95),
}
# After a bare closer, a model takes up its unfinished sentence again in the answer.
LAST_SENTENCE = "I have thought enough, and will give my answer now."
# A cut waits this many tokens at most for the end of a character, a word's start or a marker.
MAX_DELAY_TOKENS = 4
_TAIL_CHARS = 64


def answer_tokens(max_tokens: int) -> int:
    """How many of a reply's tokens are kept for its answer."""
    return max(min(max_tokens // 2, 1024), max_tokens // 8)


def closing(thought: Thought, said: str) -> str:
    """The text that cuts a thought short after `said`, up to where the answer starts.

    It never starts with what a tokenizer would have merged into the token before it.
    """
    if not said.strip():
        return thought.when_empty.removeprefix(said) + thought.style.closer + thought.bridge
    lead = "...\n\n" if said[-1].isalnum() else "" if said[-1].isspace() else " "
    return f"{lead}{LAST_SENTENCE}{thought.before_closer}{thought.style.closer}{thought.bridge}"


class ThinkingLimits:
    """Follows one reply's thought, token by token."""

    def __init__(self, job: Job, thought: Thought, reserved_tokens: int) -> None:
        """`reserved_tokens` of the reply are for the closing and the answer."""
        self._job = job
        self._effort = EFFORTS.get(thought.effort or "", Effort())
        self._reserved_tokens = reserved_tokens
        self._loops = LoopDetector()
        self._tokens = 0
        self._deadline = math.inf
        # The end of the thought so far.
        self.tail = ""
        self.requested: ThinkingCut | None = None

    def add(self, token: int, text: str) -> None:
        if not self._tokens and self._job.think_seconds is not None:
            self._deadline = time.monotonic() + self._job.think_seconds
        self._tokens += 1
        self._loops.add(token, text)
        self.tail = (self.tail + text)[-_TAIL_CHARS:]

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
