"""A drafter that expects text which has begun to repeat to go on repeating."""

from array import array
from bisect import bisect

from fireside.runtime.engine.speculation.drafter import Draft
from fireside.runtime.llama.backend import Streams

# The lengths of the n-grams that are looked up, the surer first.
KEYS = (5, 2)
# A token's grade is how many of these lengths the match before it has reached.
GRADES = (3, 5, 8, 16, 32)
FIRST_ACCEPTANCE = (0.2, 0.4, 0.6, 0.8, 0.92, 0.96)
# Indexing a long prompt is spread over steps, so that no step is slow.
INDEXED_AT_ONCE = 2048


class NgramDrafter:
    """Each reply has its own index and acceptance rates, since they depend on the task."""

    def __init__(self) -> None:
        self._replies: dict[int, _Repeats] = {}

    def begin(self, slot: int) -> None:
        self._replies[slot] = _Repeats()

    def acceptance(self, slot: int) -> list[float]:
        return self._replies[slot].acceptance

    def draft(self, streams: Streams, drafts: dict[int, Draft]) -> None:
        for slot, draft in drafts.items():
            self._replies[slot].fill(streams[slot], draft)


class _Repeats:
    def __init__(self) -> None:
        self.acceptance = list(FIRST_ACCEPTANCE)
        # The latest position that followed each n-gram. Bytes are quicker to make than tuples.
        self._after: dict[bytes, int] = {}
        self._indexed = 0
        # How far back the text that is being repeated lies.
        self._distance = 0

    def fill(self, tokens: "array[int]", draft: Draft) -> None:
        self._index(tokens)
        end = len(tokens)
        places = [end - self._distance] if self._distance else []
        for size in KEYS:
            if place := self._after.get(tokens[-size:].tobytes()):
                places.append(place)
        if not places:
            return
        matches = {place: _matched(tokens, place) for place in places}
        source = max(matches, key=matches.__getitem__)
        if not matches[source]:
            return
        self._distance = end - source
        for ahead in range(end):
            token = tokens[source + ahead % self._distance]
            # A negative token stands for an image.
            if token < 0 or not draft.add(token, bisect(GRADES, matches[source] + ahead)):
                return

    def _index(self, tokens: "array[int]") -> None:
        stop = min(len(tokens), self._indexed + INDEXED_AT_ONCE)
        for place in range(self._indexed, stop):
            for size in KEYS:
                if place >= size:
                    self._after[tokens[place - size : place].tobytes()] = place
        self._indexed = stop


def _matched(tokens: "array[int]", place: int) -> int:
    """How many tokens before `place` equal those at the end, up to the top grade's length."""
    length = 0
    while length < min(place, GRADES[-1]) and tokens[place - 1 - length] == tokens[-1 - length]:
        length += 1
    return length
