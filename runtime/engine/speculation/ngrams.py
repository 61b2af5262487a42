"""Draft from n-grams: copy from the sequence itself if its end matches, or else guess from counts.

The copy is prompt lookup: the tokens that followed an earlier occurrence of the last n-gram.
"""

from array import array
from bisect import bisect

from fireside.runtime.engine.cache.prefix import Scope
from fireside.runtime.engine.speculation.drafter import Draft
from fireside.runtime.engine.speculation.ngram_counts import MAX_CONTEXT_TOKENS, NgramCounts
from fireside.runtime.llama.backend import TokensBySlot

# The longer n-gram comes first, so that it wins a tie.
NGRAM_SIZES = (5, 2)
# The boundaries of the confidence buckets, by the length of the match before a draft token.
MATCH_LENGTH_BUCKETS = (3, 5, 8, 16, 32)
COPY_PRIOR_RATES = (0.2, 0.4, 0.6, 0.8, 0.92, 0.96)
# The buckets of guesses follow those of copies. These are by the probability that the counts give.
GUESS_PROB_BUCKETS = (0.2, 0.35)
GUESS_PRIOR_RATES = (0.12, 0.25, 0.5)
# A weaker guess gains next to nothing, and steps without drafts must go on being timed.
MIN_GUESS_PROB = 0.1
# Indexing a long prompt is spread over steps, so that no step is slow.
MAX_INDEXED_PER_STEP = 2048
# How many scopes' counts are kept. Each takes up to 6 MB.
MAX_SCOPES = 8


class NgramDrafter:
    """A `LookupDrafter`. Acceptance depends on the task, so each sequence has its own rates."""

    def __init__(self) -> None:
        self._indexes: dict[int, _NgramIndex] = {}
        # The scope that started a sequence longest ago comes first.
        self._counts_by_scope: dict[Scope, NgramCounts] = {}

    def start_sequence(self, slot: int, scope: Scope | None) -> None:
        counts = NgramCounts()
        if scope:
            counts = self._counts_by_scope[scope] = self._counts_by_scope.pop(scope, counts)
            if len(self._counts_by_scope) > MAX_SCOPES:
                del self._counts_by_scope[next(iter(self._counts_by_scope))]
        self._indexes[slot] = _NgramIndex(counts)

    def forget(self) -> None:
        for counts in self._counts_by_scope.values():
            counts.clear()

    def acceptance_rates(self, slot: int) -> list[float]:
        return self._indexes[slot].acceptance_rates

    def draft(self, tokens_by_slot: TokensBySlot, drafts: dict[int, Draft]) -> None:
        for slot, draft in drafts.items():
            self._indexes[slot].fill(tokens_by_slot[slot], draft)


class _NgramIndex:
    def __init__(self, counts: NgramCounts) -> None:
        self.acceptance_rates = [*COPY_PRIOR_RATES, *GUESS_PRIOR_RATES]
        self._counts = counts
        # The sequence's length at its last draft. Counting starts at the first, after the prompt.
        self._num_counted = 0
        # The position after each n-gram's latest occurrence. Bytes are quicker to make than tuples.
        self._position_after: dict[bytes, int] = {}
        self._num_indexed = 0
        # How far back the last draft was copied from. Trying that again follows a copy past an
        # edited token, where no n-gram matches.
        self._copy_distance = 0

    def fill(self, tokens: "array[int]", draft: Draft) -> None:
        self._count(tokens)
        self._copy(tokens, draft)
        if not draft.tokens:
            self._guess(tokens, draft)

    def _count(self, tokens: "array[int]") -> None:
        for position in range(self._num_counted or len(tokens), len(tokens)):
            context = tokens[max(0, position - MAX_CONTEXT_TOKENS) : position]
            self._counts.add(context, tokens[position])
        self._num_counted = len(tokens)

    def _guess(self, tokens: "array[int]", draft: Draft) -> None:
        context = tokens[-MAX_CONTEXT_TOKENS:]
        while guess := self._counts.predict(context):
            prob, token = guess
            bucket = len(COPY_PRIOR_RATES) + bisect(GUESS_PROB_BUCKETS, prob)
            if prob < MIN_GUESS_PROB or not draft.add(token, bucket):
                return
            context.append(token)

    def _copy(self, tokens: "array[int]", draft: Draft) -> None:
        """Copy into the draft what follows the longest match of the sequence's end."""
        self._index(tokens)
        end = len(tokens)
        candidates = [end - self._copy_distance] if self._copy_distance else []
        for size in NGRAM_SIZES:
            if position := self._position_after.get(tokens[-size:].tobytes()):
                candidates.append(position)
        if not candidates:
            return
        match_lengths = {position: _match_length(tokens, position) for position in candidates}
        source = max(match_lengths, key=match_lengths.__getitem__)
        if not match_lengths[source]:
            return
        self._copy_distance = end - source
        for offset in range(end):
            # The copy wraps round when it reaches the end, as a loop in the text would.
            token = tokens[source + offset % self._copy_distance]
            bucket = bisect(MATCH_LENGTH_BUCKETS, match_lengths[source] + offset)
            # A negative token is an image's placeholder.
            if token < 0 or not draft.add(token, bucket):
                return

    def _index(self, tokens: "array[int]") -> None:
        stop = min(len(tokens), self._num_indexed + MAX_INDEXED_PER_STEP)
        for position in range(self._num_indexed, stop):
            for size in NGRAM_SIZES:
                if position >= size:
                    self._position_after[tokens[position - size : position].tobytes()] = position
        self._num_indexed = stop


def _match_length(tokens: "array[int]", position: int) -> int:
    """Count the tokens before `position` that equal the last ones, up to the top bucket."""
    length, max_length = 0, min(position, MATCH_LENGTH_BUCKETS[-1])
    while length < max_length and tokens[position - 1 - length] == tokens[-1 - length]:
        length += 1
    return length
