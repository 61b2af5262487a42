"""A drafter that guesses that text which has begun to repeat will go on repeating."""

from array import array
from bisect import bisect
from collections.abc import Iterator

from fireside.runtime.engine.speculation import Guess

# The lengths of the runs that are looked up, the surer first.
KEYS = (5, 2)
# A guess's grade is how many of these lengths the match behind it has reached.
GRADES = (3, 5, 8, 16, 32)
# Indexing a long prompt is spread over steps, so that no step is slow.
INDEXED_AT_ONCE = 2048


class NgramDrafter:
    def __init__(self) -> None:
        self.odds = [0.2, 0.4, 0.6, 0.8, 0.92, 0.96]
        # The latest position that followed each run of tokens.
        self._after: dict[tuple[int, ...], int] = {}
        self._indexed = 0
        # How far back the text that is being repeated lies.
        self._distance = 0

    def cost(self, tokens: "array[int]") -> float:
        return 0.0

    def earn(self, seconds: float) -> None:
        """These guesses take no time, so there is none to make up for."""

    def guesses(self, tokens: "array[int]") -> Iterator[Guess]:
        self._index(tokens)
        end = len(tokens)
        places = [end - self._distance] if self._distance else []
        places += filter(None, (self._after.get(tuple(tokens[-size:])) for size in KEYS))
        matches = {place: _matched(tokens, place) for place in places}
        source = max(matches, key=matches.__getitem__, default=0)
        if not source or not matches[source]:
            return
        self._distance = end - source
        for ahead in range(end):
            token = tokens[source + ahead % self._distance]
            if token < 0:
                return
            yield Guess(token, bisect(GRADES, matches[source] + ahead))

    def _index(self, tokens: "array[int]") -> None:
        stop = min(len(tokens), self._indexed + INDEXED_AT_ONCE)
        for size in KEYS:
            for place in range(max(self._indexed, size), stop):
                self._after[tuple(tokens[place - size : place])] = place
        self._indexed = stop


def _matched(tokens: "array[int]", place: int) -> int:
    """How many tokens before `place` equal those at the end, up to the top grade's length."""
    length = 0
    while length < min(place, GRADES[-1]) and tokens[place - 1 - length] == tokens[-1 - length]:
        length += 1
    return length
