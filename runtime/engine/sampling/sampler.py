"""Sample tokens from logits, for all the rows of a batch at once."""

import random
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from fireside.runtime.core.settings import Sampling
from fireside.runtime.engine.sampling.dry import DryPenalty
from fireside.runtime.llama.backend import Logits, Rows, TopKLogits

Indices = NDArray[np.intp]
# How to sample one row: temperature, top-k, top-p, min-p, and a uniform random number in [0, 1).
RowParams = tuple[float, int, float, float, float]

# A row with a larger top-k is sampled alone, so that it does not widen the others.
MAX_BATCHED_TOP_K = 128
# How many of the latest tokens the repeat penalty sees by default, as in llama.cpp.
DEFAULT_REPEAT_LAST_N = 64
# How many columns `_top_k_columns` reduces to one maximum.
GROUP_SIZE = 16
# Top-k kernels break ties arbitrarily. So this many more tokens are taken than are needed, and
# of equal logits the lowest token wins, whichever kernel ran. A top-k on the GPU then gives the
# same reply as full rows, unless more than this many logits tie at its edge.
TIE_MARGIN = 8


class Sampler:
    """One sequence's sampling settings, penalty state and random numbers."""

    def __init__(
        self, sampling: Sampling, logit_bias: dict[int, float], piece: Callable[[int], bytes]
    ) -> None:
        temperature = sampling.temperature or 0.0
        top_k = (sampling.top_k or 2**31) if temperature else 1
        top_p = 1.0 if sampling.top_p is None else sampling.top_p
        self._params = (max(temperature, 1e-6), top_k, top_p, sampling.min_p or 0.0)
        window = DEFAULT_REPEAT_LAST_N if sampling.repeat_last_n is None else sampling.repeat_last_n
        self._repeat_penalty = (sampling.repeat_penalty or 1.0) if window else 1.0
        self._repeat_start = -window if window > 0 else 0
        self._presence_penalty = sampling.presence_penalty or 0.0
        self._frequency_penalty = sampling.frequency_penalty or 0.0
        uses_dry = sampling.dry_multiplier and sampling.dry_penalty_last_n != 0
        self._dry = DryPenalty(sampling, piece) if uses_dry else None
        self._logit_bias = logit_bias
        self._counts: Counter[int] = Counter()
        self._num_counted = 0
        self._random = random.Random(sampling.seed)
        self._uniforms: list[float] = []
        self.batchable = top_k <= MAX_BATCHED_TOP_K and not (
            logit_bias
            or self._repeat_penalty != 1
            or self._presence_penalty
            or self._frequency_penalty
            or self._dry
        )

    def row_params(self, start: int, count: int) -> list[RowParams]:
        """Return the sampling parameters for `count` output tokens, from index `start` on.

        Each index has one random number, however often it is sampled. So a draft token is accepted
        only if it is the token that would have been sampled without a draft.
        """
        while len(self._uniforms) < start + count:
            self._uniforms.append(self._random.random())
        return [(*self._params, uniform) for uniform in self._uniforms[start : start + count]]

    def apply_penalties(self, row: Logits, tokens: Sequence[int], num_prompt_tokens: int) -> None:
        """Apply the logit bias and the penalties, in place."""
        if self._logit_bias:
            row[list(self._logit_bias)] += list(self._logit_bias.values())
        if self._repeat_penalty != 1:
            recent = [token for token in set(tokens[self._repeat_start :]) if token >= 0]
            row[recent] *= np.where(row[recent] > 0, 1 / self._repeat_penalty, self._repeat_penalty)
        if self._presence_penalty or self._frequency_penalty:
            self._counts.update(tokens[num_prompt_tokens + self._num_counted :])
            self._num_counted = len(tokens) - num_prompt_tokens
            counts = np.fromiter(self._counts.values(), np.float32)
            row[list(self._counts)] -= self._presence_penalty + self._frequency_penalty * counts
        if self._dry:
            self._dry.penalize(row, tokens)


def ban_tokens(rows: Rows, tokens: list[int]) -> None:
    """Mask these tokens in every row, in place."""
    if isinstance(rows, TopKLogits):
        rows.logits[np.isin(rows.tokens, tokens)] = -np.inf
        for row in rows.full_rows.values():
            row[tokens] = -np.inf
    else:
        rows[:, tokens] = -np.inf


def sample(rows: Rows, params: list[RowParams]) -> list[int]:
    """Sample each row with top-k, top-p, min-p and then temperature, which is llama.cpp's order."""
    max_top_k = max(top_k for _, top_k, _, _, _ in params)
    if not isinstance(rows, TopKLogits):
        if max_top_k == 1:
            best: list[int] = rows.argmax(axis=1).tolist()
            return best
        if len(params) == 1 and max_top_k > max(MAX_BATCHED_TOP_K, rows.shape[1]):
            return [_sample_without_top_k(rows[0], params[0])]
    temperature, top_k, top_p, min_p, uniform = np.array(params).T[:, :, None]
    tokens, scores = top_tokens(rows, max_top_k)
    scores = scores - scores[:, :1]
    weights = np.exp(scores) * (np.arange(scores.shape[1]) < top_k)
    sums = weights.cumsum(axis=1)
    kept = (sums - weights <= top_p * sums[:, -1:]) & (weights >= min_p) & (weights > 0)
    sums = (np.exp(scores / temperature) * kept).cumsum(axis=1)
    chosen = (sums > uniform * sums[:, -1:]).argmax(axis=1)
    sampled: list[int] = tokens[np.arange(len(tokens)), chosen].tolist()
    return sampled


def _sample_without_top_k(row: Logits, params: RowParams) -> int:
    """Sample one row that has no top-k.

    Sorting a whole vocabulary takes longer than a step, so only tokens that may survive are sorted.
    """
    temperature, _, top_p, min_p, uniform = params
    # An extreme penalty can overflow a logit, and then no token would be left to draw.
    if not np.isfinite(best := row.max()):
        return int(row.argmax())
    scores = row - best
    weights = np.exp(scores)
    total = float(weights.sum())
    # The tokens below this weight sum to less than the mass that top-p discards.
    min_weight = min(1.0, (1 - top_p) * total / len(row))
    tokens = np.flatnonzero(weights >= max(min_p, min_weight))
    if top_p < 1:
        tokens = tokens[(-weights[tokens]).argsort()]
        tokens = tokens[weights[tokens].cumsum(dtype=float) - weights[tokens] <= top_p * total]
    sums = np.exp(scores[tokens] / temperature).cumsum(dtype=float)
    return int(tokens[sums.searchsorted(uniform * sums[-1], "right")])


def top_tokens(rows: Rows, count: int) -> tuple[NDArray[np.integer], Logits]:
    """Return each row's top `count` tokens and their logits, the highest first."""
    tokens: NDArray[np.integer]
    if isinstance(rows, TopKLogits):
        tokens, logits = rows.tokens, rows.logits
    else:
        tokens = _top_k_columns(rows, min(count + TIE_MARGIN, rows.shape[1]))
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


def _top_k_columns(values: Logits, count: int) -> Indices:
    """Find the columns of each row's `count` largest values, in no order.

    Partitioning a whole vocabulary is several times slower than one pass for maxima. So columns are
    put in strided groups of `GROUP_SIZE`: the top values can lie only in the groups with the top
    maxima, or in the columns left over.
    """
    num_rows, num_columns = values.shape
    if num_columns <= 2 * GROUP_SIZE * count:
        return values.argpartition(-count, axis=1)[:, -count:]
    num_groups, remainder = divmod(num_columns, GROUP_SIZE)
    num_grouped = num_groups * GROUP_SIZE
    # fmax, which need not look for NaN, is nearly twice as fast as max.
    maxima = np.fmax.reduce(
        values[:, :num_grouped].reshape(num_rows, GROUP_SIZE, num_groups), axis=1
    )
    top_groups = _top_k_columns(maxima, count)[:, :, None]
    columns = (top_groups + num_groups * np.arange(GROUP_SIZE)).reshape(num_rows, -1)
    if remainder:
        columns = np.hstack([columns, np.tile(np.arange(num_grouped, num_columns), (num_rows, 1))])
    rows = np.arange(num_rows)[:, None]
    candidates = values.take(columns + rows * num_columns)
    best: Indices = columns[rows, candidates.argpartition(-count, axis=1)[:, -count:]]
    return best
