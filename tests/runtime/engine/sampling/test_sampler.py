"""The batched sampler against full sorts and exact probabilities."""

import numpy as np
import pytest

from fireside.runtime.core.settings import Sampling
from fireside.runtime.engine.sampling.sampler import TIE_MARGIN, Sampler, sample, top_tokens
from fireside.runtime.llama.backend import TopKLogits


@pytest.mark.parametrize("width", [5, 700, 49_152, 151_937])
@pytest.mark.parametrize("count", [1, 40, 500])
def test_top_tokens_match_a_full_sort(width, count):
    logits = np.random.default_rng(width).permutation(3 * width).reshape(3, -1).astype(np.float32)
    logits[0, -1] = 1e9
    assert (top_tokens(logits, count)[0] == np.argsort(-logits)[:, :count]).all()


@pytest.mark.parametrize("count", [1, 40])
def test_ties_go_to_the_lowest_token_with_any_top_k_kernel(count):
    rng = np.random.default_rng(count)
    logits = np.array([rng.permutation(9000) // 6 for _ in range(20)], np.float32)
    expected = np.argsort(-logits, stable=True)[:, :count]
    # This top-k prefers the highest token.
    tokens = np.argsort(logits, stable=True)[:, -count - TIE_MARGIN :]
    top_k_logits = TopKLogits(tokens, np.take_along_axis(logits, tokens, 1), {})
    assert (top_tokens(logits, count)[0] == expected).all()
    assert (top_tokens(top_k_logits, count)[0] == expected).all()


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(temperature=1), [8, 4, 2, 1]),
        (Sampling(temperature=0.5), [64, 16, 4, 1]),
        (Sampling(temperature=0), [1, 0, 0, 0]),
        (Sampling(temperature=1, top_k=2), [2, 1, 0, 0]),
        (Sampling(temperature=1, top_p=0.85), [4, 2, 1, 0]),
        (Sampling(temperature=1, top_p=0), [1, 0, 0, 0]),
        (Sampling(temperature=1, min_p=0.3), [2, 1, 0, 0]),
    ],
)
def test_tokens_come_with_the_right_frequencies(sampling, weights):
    count = 2000
    logits = np.tile(np.array([*np.log([8, 4, 2, 1]), -np.inf], np.float32), (count, 1))
    settings = Sampler(sampling, {}, bytes).row_params(0, 1)[0][:-1]
    tokens = sample(logits, [(*settings, index / count) for index in range(count)])
    expected = np.array([*weights, 0]) / sum(weights)
    assert np.bincount(tokens, minlength=5) / count == pytest.approx(expected, abs=0.001)


def test_bias_and_penalties_change_the_right_logits():
    sampling = Sampling(repeat_penalty=2, presence_penalty=0.5, frequency_penalty=0.25)
    row = np.array([4, 4, -4, 4], np.float32)
    Sampler(sampling, {3: -10}, bytes).apply_penalties(row, [0, 1, 1, 2], num_prompt_tokens=1)
    assert row.tolist() == [2, 1, -8.75, -6]


@pytest.mark.parametrize(("last_n", "penalized"), [(None, 64), (0, 0), (3, 3), (-1, 100)])
def test_the_repeat_penalty_sees_the_last_n_tokens(last_n, penalized):
    row = np.ones(100, np.float32)
    Sampler(Sampling(repeat_penalty=2, repeat_last_n=last_n), {}, bytes).apply_penalties(
        row, range(100), 1
    )
    assert row.tolist() == [1] * (100 - penalized) + [0.5] * penalized


@pytest.mark.parametrize(("top_p", "min_p"), [(1, 0), (0.9, 0), (0.3, 0.05), (1, 0.05), (0, 0)])
def test_without_top_k_a_row_alone_has_the_frequencies_of_a_full_sort(top_p, min_p):
    row = np.random.default_rng(0).normal(0, 3, 300).astype(np.float32)
    row[::7] = -np.inf
    params = [(0.8, 2**31, top_p, min_p, index / 1000) for index in range(1000)]
    alone = [sample(row[None], [each])[0] for each in params]
    sorted_ = sample(np.tile(row, (1000, 1)), params)
    assert np.abs(np.bincount(alone, minlength=300) - np.bincount(sorted_, minlength=300)).max() < 2


@pytest.mark.parametrize("logit", [np.inf, np.nan])
def test_a_non_finite_logit_is_sampled_without_an_error(logit):
    row = np.zeros((1, 5000), np.float32)
    row[0, 7] = logit
    assert sample(row, [(0.8, 2**31, 0.95, 0.05, 0.5)]) == [7]
