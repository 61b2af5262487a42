"""Checks of whether a sequence should run now. They change no state."""

from fireside.runtime.engine.cache.prefix import common_prefix_length
from fireside.runtime.engine.cache.prefix_cache import PrefixCache
from fireside.runtime.engine.scheduling.sequence import Sequence

# A sequence waits for another's prefill only if it can then reuse this many more tokens.
MIN_SHARED_TOKENS = 16
# Cells kept free for each running sequence, so that a new one is not preempted at once.
HEADROOM_CELLS = 16
# A prefill-only job must have this many tokens to compute. Fewer add little to a request's step.
MIN_PREFILL_ONLY_TOKENS = 16


def find_inflight_prefix(
    sequence: Sequence, running: list[Sequence], cache: PrefixCache
) -> tuple[Sequence, int] | None:
    """Find a running sequence that is about to prefill a prefix of this one, and that length.

    If a chunk of its prefill ends there, this sequence can share the prefix and not compute it.
    """
    prompt, num_cached_tokens = sequence.tokens[:-1], None
    for other in running:
        if other.decoding or other.scope != sequence.scope:
            continue
        num_common = common_prefix_length(other.tokens, prompt)
        if num_common <= other.num_computed_tokens:
            continue
        for boundary in other.chunk_boundaries:
            if 0 <= num_common - boundary < MIN_SHARED_TOKENS:
                return other, boundary
        if num_cached_tokens is None:
            num_cached_tokens = cache.match(sequence.cache_query)
        if num_common - num_cached_tokens >= MIN_SHARED_TOKENS:
            return other, num_common
    return None


def cells_needed(sequence: Sequence, running: list[Sequence], cache: PrefixCache) -> int:
    """Count the KV cells that the running sequences would need with this one among them."""
    reserved = cache.num_used_cells(busy_only=True)
    reserved += sum(other.num_uncomputed_tokens + HEADROOM_CELLS for other in running)
    reserved += sum(each.extra_image_cells() for each in [sequence, *running])
    num_shared = cache.match(sequence.cache_query, busy_only=True)
    return reserved + len(sequence.tokens) - num_shared + HEADROOM_CELLS


def is_worth_prefilling(sequence: Sequence, cache: PrefixCache) -> bool:
    """Whether the KV pool lacks enough of a prefill-only job's prompt."""
    return len(sequence.tokens) - cache.match(sequence.cache_query) > MIN_PREFILL_ONLY_TOKENS


def has_other_callers(sequence: Sequence, cache: PrefixCache) -> bool:
    """Whether another caller has used the model lately, and so may be about to again."""
    return any(slot.tokens and slot.scope.caller != sequence.scope.caller for slot in cache.slots)
