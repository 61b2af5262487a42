"""DRY against a naive reference implementation."""

import random
import sys
from array import array

import numpy as np
import pytest

from fireside.runtime.core.settings import Sampling
from fireside.runtime.engine.sampling import dry
from fireside.runtime.engine.sampling.sampler import Sampler, sample

PIECES = [b"a", b"b", b"c", b"ab", b".\n", b":", b"d"]
IMAGE = -1


def penalties(sampler, tokens):
    row = np.zeros(len(PIECES), np.float32)
    sampler.apply_penalties(row, tokens, 0)
    return row


def dry_sampler(**settings):
    sampling = Sampling(**{f"dry_{name}": value for name, value in settings.items()})
    return Sampler(sampling, {}, PIECES.__getitem__)


def reference_penalties(
    tokens, multiplier, base, allowed_length, penalty_last_n, sequence_breakers
):
    def text(run):
        return b"".join(PIECES[token] for token in run if token != IMAGE).decode()

    def ends_breaker(at):
        before, upto = text(tokens[:at]), text(tokens[: at + 1])
        ends = range(len(before) + 1, len(upto) + 1)
        return any(upto[:end].endswith(sequence_breakers) for end in ends)

    limit = next((n for n in range(len(tokens)) if ends_breaker(len(tokens) - 1 - n)), len(tokens))
    window = tokens if penalty_last_n < 0 else tokens[-penalty_last_n:]
    row = np.zeros(len(PIECES))
    for at, token in enumerate(window[1:], 1):
        if token == IMAGE or any(breaker in text([token]) for breaker in sequence_breakers):
            continue
        for length in range(allowed_length, min(at, limit) + 1):
            if window[at - length : at] == window[len(window) - length :]:
                row[token] = -max(-row[token], multiplier * base ** (length - allowed_length))
    return row


@pytest.mark.parametrize("seed", range(60))
def test_the_penalties_are_those_of_the_definition(seed):
    rng = random.Random(seed)
    settings = {
        "multiplier": rng.choice([0.5, 2]),
        "base": rng.choice([1, 1.1, 1.75]),
        "allowed_length": rng.choice([0, 1, 2, 4]),
        "penalty_last_n": rng.choice([-1, 1, 5, 12, 64]),
        "sequence_breakers": rng.choice([(), ("\n", ":"), ("bca",), ("b", "dd")]),
    }
    sampler, tokens = dry_sampler(**settings), [0]
    for _ in range(20):
        # Forced tokens come several at a time, and copies make long repeats.
        start = rng.randrange(len(tokens))
        copy = tokens[start : start + rng.choice([0, 1, 1, 8])]
        tokens += copy or rng.choices([IMAGE, 0, 0, 0, *range(len(PIECES))], k=2)
        if rng.random() < 0.7:
            assert penalties(sampler, tokens) == pytest.approx(
                reference_penalties(tokens, **settings), rel=1e-5
            )


def test_the_defaults_are_llama_servers():
    assert penalties(dry_sampler(multiplier=2), [0, 1, 2, 3, 0, 1, 2]).tolist() == [
        0,
        0,
        0,
        -3.5,
        0,
        0,
        0,
    ]
    assert penalties(dry_sampler(multiplier=2), [0, 1, 2, *[6] * 59, 0, 1])[2] == -2
    assert penalties(dry_sampler(multiplier=2), [0, 1, 2, *[6] * 60, 0, 1])[2] == 0
    assert not penalties(dry_sampler(multiplier=2), [0, 5, 2, 3, 0, 5, 2]).any()


@pytest.mark.parametrize("off", [{}, {"multiplier": 0}, {"multiplier": 1, "penalty_last_n": 0}])
def test_a_sampler_with_dry_off_is_batchable(off):
    assert dry_sampler(**off).batchable and not dry_sampler(multiplier=1).batchable


def count_lines_run(sampler, tokens):
    """Count the lines of Python that DRY runs to penalize one row."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        if event == "line":
            count += 1
        return trace if frame.f_code.co_filename == dry.__file__ else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        penalties(sampler, tokens)
    finally:
        sys.settrace(previous)
    return count


def test_the_prompt_costs_linear_work_and_each_later_token_a_fixed_number_of_operations():
    length = 2000
    sampler, tokens = dry_sampler(multiplier=1, penalty_last_n=-1), array("q", [0] * length)
    # One repeated token is the worst case: a naive match compares length ** 2 / 2 pairs.
    assert length < count_lines_run(sampler, tokens) < 20 * length
    tokens.append(0)
    assert 0 < count_lines_run(sampler, tokens) < 200


def test_the_penalty_for_a_very_long_repeat_is_finite():
    row = penalties(
        dry_sampler(multiplier=100, base=100, penalty_last_n=-1), array("q", [0] * 2**17)
    )
    # A grammar may allow nothing else.
    row[1:] = -np.inf
    assert np.isfinite(row[0]) and sample(row[None], [(1e-6, 40, 0.9, 0.0, 0.5)]) == [0]
