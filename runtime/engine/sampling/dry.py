"""DRY ("don't repeat yourself"): a penalty on each token that would extend a repeated sequence.

The settings are llama-server's. A token that followed an earlier copy of the last `length` tokens
loses `multiplier * base ** (length - allowed_length)` from its logit.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from fireside.runtime.core.settings import DRY_DEFAULTS, Sampling, merged
from fireside.runtime.llama.backend import Logits

# Finite, so that a penalized token can still be drawn when a grammar allows no other.
MAX_PENALTY = 1e30


class DryPenalty:
    """Tracks one sequence's repeats. A new token costs a few array operations over the window."""

    def __init__(self, sampling: Sampling, piece: Callable[[int], bytes]) -> None:
        sampling = merged(sampling, DRY_DEFAULTS)
        assert sampling.dry_multiplier and sampling.dry_base and sampling.dry_penalty_last_n
        self._log_multiplier = math.log(sampling.dry_multiplier)
        self._log_base = math.log(sampling.dry_base)
        self._allowed_length = sampling.dry_allowed_length or 0
        self._window = 2**31 if sampling.dry_penalty_last_n < 0 else sampling.dry_penalty_last_n
        self._breakers = [text.encode() for text in sampling.dry_sequence_breakers or () if text]
        self._piece = piece
        self._num_seen = 0
        # Where the tokens after the latest sequence breaker start.
        self._after_breaker = 0
        # For each position in the window: its token; whether that may be penalized; and how many of
        # the tokens before it equal the last ones.
        self._tokens = np.empty(0, np.int32)
        self._penalizable = np.empty(0, np.bool_)
        self._match_lengths = np.empty(0, np.int32)

    def penalize(self, row: Logits, tokens: Sequence[int]) -> None:
        """Lower logits in place. `tokens`, the prompt included, only grow from call to call."""
        self._update(tokens)
        max_length = len(tokens) - self._after_breaker
        if max_length < self._allowed_length:
            return
        # A repeat can reach back neither past the window's start nor past a breaker.
        positions = np.arange(len(self._tokens), dtype=np.int32)
        lengths = np.minimum(np.minimum(self._match_lengths, positions), max_length)
        repeats = (lengths >= self._allowed_length) & self._penalizable & (positions > 0)
        longest = np.full(len(row), -1, np.int32)
        np.maximum.at(longest, self._tokens[repeats], lengths[repeats])
        penalized = np.flatnonzero(longest >= 0)
        log_penalties = self._log_multiplier + self._log_base * (
            longest[penalized] - self._allowed_length
        )
        row[penalized] -= np.exp(np.minimum(log_penalties, math.log(MAX_PENALTY)))

    def _update(self, tokens: Sequence[int]) -> None:
        """Bring the window up to date with the tokens that were added since the last call."""
        start = max(self._num_seen, len(tokens) - self._window)
        new = list(tokens[start:])
        if not self._num_seen or start > self._num_seen:
            self._tokens = np.array(new, np.int32)
            self._match_lengths = np.array(_suffix_match_lengths(new), np.int32)
        else:
            for token in new:
                extended = (self._match_lengths + 1) * (self._tokens == token)
                self._match_lengths = np.append(np.int32(0), extended)[-self._window :]
                self._tokens = np.append(self._tokens, np.int32(token))[-self._window :]
        is_penalizable = {
            token: token >= 0 and not self._breaker_end(self._text(token)) for token in {*new}
        }
        penalizable = np.array([is_penalizable[token] for token in new], np.bool_)
        self._penalizable = np.append(self._penalizable, penalizable)[-self._window :]
        # A breaker may have begun in earlier tokens, of a byte or more each.
        first = max(0, start - max(map(len, self._breakers), default=0))
        pieces = [self._text(token) for token in tokens[first:]]
        if end := self._breaker_end(b"".join(pieces)):
            self._after_breaker = first + 1 + bisect_left([*accumulate(map(len, pieces))], end)
        self._num_seen = len(tokens)

    def _text(self, token: int) -> bytes:
        # Images have negative ids.
        return self._piece(token) if token >= 0 else b""

    def _breaker_end(self, text: bytes) -> int:
        """Return where the last sequence breaker in `text` ends, or 0 if there is none."""
        ends = (text.rfind(breaker) + len(breaker) for breaker in self._breakers if breaker in text)
        return max(ends, default=0)


def _suffix_match_lengths(tokens: list[int]) -> list[int]:
    """Count, for each position, the tokens before it that equal the last ones (the Z algorithm)."""
    backwards, count = tokens[::-1], len(tokens)
    matches = [0] * (count + 1)
    left = right = 0
    for shift in range(1, count):
        length = min(right - shift, matches[shift - left]) if shift < right else 0
        while shift + length < count and backwards[length] == backwards[shift + length]:
            length += 1
        matches[shift] = length
        if shift + length > right:
            left, right = shift, shift + length
    return matches[:0:-1]
