"""Whether a waiting sequence should start now. These questions change nothing."""

from fireside.runtime.engine.cache.prefix import common_length
from fireside.runtime.engine.cache.prefix_cache import PrefixCache
from fireside.runtime.engine.scheduling.sequence import Sequence

# Waiting for another request must spare this many tokens of prefill.
WORTH_SPARING = 16
# Cells kept free for each running request, so that a new one is not preempted at once.
HEADROOM = 16


def coming_prefix(
    sequence: Sequence, running: list[Sequence], cache: PrefixCache
) -> tuple[Sequence, int] | None:
    """A running request that is about to prefill a good part of this prompt, and to what length.

    If its step ends at that length, this sequence can share the prefix instead of computing it.
    """
    prompt, cached = sequence.tokens[:-1], None
    for other in running:
        if other.decoding or other.scope != sequence.scope:
            continue
        common = common_length(other.tokens, prompt)
        if common <= other.computed:
            continue
        for boundary in other.boundaries:
            if 0 <= common - boundary < WORTH_SPARING:
                return other, boundary
        cached = cache.match(sequence.query) if cached is None else cached
        if common - cached >= WORTH_SPARING:
            return other, common
    return None


def cells_needed(sequence: Sequence, running: list[Sequence], cache: PrefixCache) -> int:
    """The size of KV pool that the running requests would need with this one among them."""
    promised = cache.cells(busy_only=True) + sum(other.uncomputed + HEADROOM for other in running)
    promised += sum(each.extra_cells() for each in [sequence, *running])
    return promised + len(sequence.tokens) - cache.match(sequence.query, busy_only=True) + HEADROOM
