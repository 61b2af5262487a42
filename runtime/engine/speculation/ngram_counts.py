"""A back-off n-gram model of the target's own replies, for drafting text that copies nothing.

Its guesses are mostly wrong. They pay where a step is bound by memory, so that a second token in
it is nearly free.
"""

from collections.abc import Sequence

Ngram = tuple[int, ...]

MAX_CONTEXT_TOKENS = 2
# Added to a context's count, so that what followed a rare one is not taken as certain.
SMOOTHING = 2
# About 16,000 tokens of prose. Past this, all counts are halved and single ones are dropped.
MAX_NGRAMS = 32768


class NgramCounts:
    def __init__(self) -> None:
        self._counts: dict[Ngram, int] = {}
        # The token that has most often followed each context, or of several the latest.
        self._likeliest: dict[Ngram, int] = {}

    def add(self, context: Sequence[int], token: int) -> None:
        """Count a token after every suffix of its context."""
        counts = self._counts
        counts[()] = counts.get((), 0) + 1
        for suffix in _suffixes(context):
            ngram = (*suffix, token)
            counts[ngram] = counts.get(ngram, 0) + 1
            if counts[ngram] >= counts[(*suffix, self._likeliest.get(suffix, token))]:
                self._likeliest[suffix] = token
        if len(counts) > MAX_NGRAMS:
            self._halve()

    def predict(self, context: Sequence[int]) -> tuple[float, int] | None:
        """Return the likeliest next token's estimated probability, and that token."""
        counts = self._counts
        guesses = (
            (counts[(*suffix, token)] / (counts.get(suffix, 0) + SMOOTHING), token)
            for suffix in _suffixes(context)
            if (token := self._likeliest.get(suffix)) is not None
        )
        return max(guesses, default=None)

    def clear(self) -> None:
        self._counts.clear()
        self._likeliest.clear()

    def _halve(self) -> None:
        self._counts = {ngram: count // 2 for ngram, count in self._counts.items() if count > 1}
        self._likeliest = {
            context: token
            for context, token in self._likeliest.items()
            if (*context, token) in self._counts
        }


def _suffixes(context: Sequence[int]) -> list[Ngram]:
    last = tuple(context[-MAX_CONTEXT_TOKENS:])
    return [last[start:] for start in range(len(last) + 1)]
