"""Whether a waiting sequence should start now, and where its batches must end."""

from fireside.runtime.engine.cache import PrefixCache
from fireside.runtime.engine.prefix import common_length
from fireside.runtime.engine.running import Running
from fireside.runtime.engine.sequence import Sequence
from fireside.runtime.engine.slots import cells

# Waiting for another request, or making a checkpoint, must spare this many tokens.
WORTH_SPARING = 16
# Cells kept free for each running request, so that a new one is not paused at once.
HEADROOM = 16
# A checkpoint is made this far before a prompt's end: the next turn may render that part otherwise.
CHECKPOINT_MARGIN = 32


def awaits_prefix(sequence: Sequence, running: list[Running], cache: PrefixCache) -> bool:
    """Whether a running request is about to compute a good part of this one's prompt.

    That request is given a mark where the two part.
    """
    for other in running:
        if other.writing or other.sequence.job.adapter != sequence.job.adapter:
            continue
        common = common_length(other.sequence.tokens, sequence.tokens[:-1])
        if common <= len(other.slot.tokens):
            continue
        if any(0 <= common - mark < WORTH_SPARING for mark in other.marks):
            return True
        if common - cache.longest(sequence, cache.slots)[0] >= WORTH_SPARING:
            other.marks.add(common)
            return True
    return False


def cells_needed(sequence: Sequence, running: list[Running], cache: PrefixCache) -> int:
    """The size of pool that the running requests would need with this one among them."""
    slots = [request.slot for request in running]
    promised = cells(slots) + sum(request.unread + HEADROOM for request in running)
    promised += sum(each.extra_cells() for each in [sequence, *(r.sequence for r in running)])
    return promised + len(sequence.tokens) - cache.longest(sequence, slots)[0] + HEADROOM


def checkpoint_marks(sequence: Sequence, cached: int, shared: int) -> set[int]:
    """Where later prompts are likely to part from this one: near its end, and where it parted."""
    marks = {sequence.prompt_length - CHECKPOINT_MARGIN, shared}
    return {mark for mark in marks if cached + WORTH_SPARING <= mark < len(sequence.tokens)}
