"""Choosing tokens from logits, for all the rows of a step at once."""

import random
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from fireside.runtime.core.settings import Sampling
from fireside.runtime.engine.sampling.dry import Dry
from fireside.runtime.llama.backend import Logits, Rows, Shortlist

Indices = NDArray[np.intp]
# Temperature, top-k, top-p, min-p, and a random number below 1.
Draw = tuple[float, int, float, float, float]

# A row with a larger top-k is sampled alone, so that it does not widen the others.
BATCH_TOP_K = 128
# How many of the latest tokens the repeat penalty sees by default, as in llama.cpp.
REPEAT_WINDOW = 64
FOLD = 16
# Top-k kernels break ties as they please. So this many more tokens are taken than are needed, and
# of equal logits the lowest token wins, whichever kernel ran.
SPARE = 8


class Sampler:
    """One request's settings and random numbers."""

    def __init__(
        self, sampling: Sampling, bias: dict[int, float], piece: Callable[[int], bytes]
    ) -> None:
        temperature = sampling.temperature or 0.0
        top_k = (sampling.top_k or 2**31) if temperature else 1
        top_p = 1.0 if sampling.top_p is None else sampling.top_p
        self._limits = (max(temperature, 1e-6), top_k, top_p, sampling.min_p or 0.0)
        window = REPEAT_WINDOW if sampling.repeat_last_n is None else sampling.repeat_last_n
        self._repeat = (sampling.repeat_penalty or 1.0) if window else 1.0
        self._repeat_start = -window if window > 0 else 0
        self._presence = sampling.presence_penalty or 0.0
        self._frequency = sampling.frequency_penalty or 0.0
        uses_dry = sampling.dry_multiplier and sampling.dry_penalty_last_n != 0
        self._dry = Dry(sampling, piece) if uses_dry else None
        self._bias = bias
        self._counts: Counter[int] = Counter()
        self._counted = 0
        self._random = random.Random(sampling.seed)
        self._numbers: list[float] = []
        self.batchable = top_k <= BATCH_TOP_K and not (
            bias or self._repeat != 1 or self._presence or self._frequency or self._dry
        )

    def draws(self, start: int, count: int) -> list[Draw]:
        """The draws for `count` of the reply's tokens, from index `start` on.

        Each place has its own random number, however often it is tried. So a drafted token is kept
        only when it is the very token that would have been chosen without it.
        """
        while len(self._numbers) < start + count:
            self._numbers.append(self._random.random())
        return [(*self._limits, number) for number in self._numbers[start : start + count]]

    def adjust(self, row: Logits, tokens: Sequence[int], prompt_length: int) -> None:
        """Apply the bias and the penalties in place."""
        if self._bias:
            row[list(self._bias)] += list(self._bias.values())
        if self._repeat != 1:
            recent = [token for token in set(tokens[self._repeat_start :]) if token >= 0]
            row[recent] *= np.where(row[recent] > 0, 1 / self._repeat, self._repeat)
        if self._presence or self._frequency:
            self._counts.update(tokens[prompt_length + self._counted :])
            self._counted = len(tokens) - prompt_length
            counts = np.fromiter(self._counts.values(), np.float32)
            row[list(self._counts)] -= self._presence + self._frequency * counts
        if self._dry:
            self._dry.penalize(row, tokens)


def ban(rows: Rows, tokens: list[int]) -> None:
    """Rule these tokens out of all the rows, in place."""
    if isinstance(rows, Shortlist):
        rows.logits[np.isin(rows.tokens, tokens)] = -np.inf
        for row in rows.whole.values():
            row[tokens] = -np.inf
    else:
        rows[:, tokens] = -np.inf


def sample(rows: Rows, draws: list[Draw]) -> list[int]:
    """A token for each row: top-k, top-p, min-p and then temperature, in llama.cpp's order."""
    widest = max(draw[1] for draw in draws)
    if not isinstance(rows, Shortlist):
        if widest == 1:
            best: list[int] = rows.argmax(axis=1).tolist()
            return best
        if len(draws) == 1 and widest > max(BATCH_TOP_K, rows.shape[1]):
            return [_sample_unlimited(rows[0], draws[0])]
    temperature, top_k, top_p, min_p, number = np.array(draws).T[:, :, None]
    tokens, scores = likeliest(rows, widest)
    scores = scores - scores[:, :1]
    weights = np.exp(scores) * (np.arange(scores.shape[1]) < top_k)
    sums = weights.cumsum(axis=1)
    kept = (sums - weights <= top_p * sums[:, -1:]) & (weights >= min_p) & (weights > 0)
    sums = (np.exp(scores / temperature) * kept).cumsum(axis=1)
    chosen = (sums > number * sums[:, -1:]).argmax(axis=1)
    sampled: list[int] = tokens[np.arange(len(tokens)), chosen].tolist()
    return sampled


def _sample_unlimited(row: Logits, draw: Draw) -> int:
    """With no top-k. Sorting a whole vocabulary takes longer than a step, so sort what can stay."""
    temperature, _, top_p, min_p, number = draw
    # An extreme penalty can overflow a logit, and then no token would be left to draw.
    if not np.isfinite(best := row.max()):
        return int(row.argmax())
    scores = row - best
    weights = np.exp(scores)
    total = float(weights.sum())
    # Tokens lighter than this weigh less, all together, than top-p leaves out.
    floor = min(1.0, (1 - top_p) * total / len(row))
    tokens = np.flatnonzero(weights >= max(min_p, floor))
    if top_p < 1:
        tokens = tokens[(-weights[tokens]).argsort()]
        tokens = tokens[weights[tokens].cumsum(dtype=float) - weights[tokens] <= top_p * total]
    sums = np.exp(scores[tokens] / temperature).cumsum(dtype=float)
    return int(tokens[sums.searchsorted(number * sums[-1], "right")])


def likeliest(rows: Rows, count: int) -> tuple[NDArray[np.integer], Logits]:
    """The best `count` tokens of each row and their logits, best first."""
    tokens: NDArray[np.integer]
    if isinstance(rows, Shortlist):
        tokens, logits = rows.tokens, rows.logits
    else:
        tokens = _best_columns(rows, min(count + SPARE, rows.shape[1]))
        logits = rows[np.arange(len(rows))[:, None], tokens]
    starts = np.arange(0, logits.size, logits.shape[1])[:, None]
    order = (-logits).argsort()[:, : count + 1] + starts
    best = logits.take(order)
    # A sort by two keys is several times slower, and ties are rare.
    if (best[:, 1:] == best[:, :-1]).any():
        order = np.lexsort((tokens, -logits)) + starts
    return tokens.take(order[:, :count]), best[:, :count]


def log_softmax(row: Logits) -> Logits:
    shifted: Logits = row - row.max()
    shifted -= np.log(np.exp(shifted).sum())
    # JSON has no infinity, and this is the floor that OpenAI reports.
    return np.maximum(shifted, -9999.0)


def _best_columns(values: Logits, count: int) -> Indices:
    """The columns of each row's largest values, in no order.

    Partitioning a whole vocabulary is several times slower than one pass for maxima. So a row is
    folded onto itself: the best values can only lie under the best maxima, or in the remainder.
    """
    height, width = values.shape
    if width <= 2 * FOLD * count:
        return values.argpartition(-count, axis=1)[:, -count:]
    span, remainder = divmod(width, FOLD)
    # fmax, which need not look for NaN, is nearly twice as fast as max.
    maxima = np.fmax.reduce(values[:, : span * FOLD].reshape(height, FOLD, span), axis=1)
    columns = (_best_columns(maxima, count)[:, :, None] + span * np.arange(FOLD)).reshape(
        height, -1
    )
    if remainder:
        columns = np.hstack([columns, np.tile(np.arange(span * FOLD, width), (height, 1))])
    rows = np.arange(height)[:, None]
    candidates = values.take(columns + rows * width)
    best: Indices = columns[rows, candidates.argpartition(-count, axis=1)[:, -count:]]
    return best
