"""The probabilities of choices, against a sum over every way to spell them."""

import math
import random
import zlib

import numpy as np
import pytest

from fireside.runtime.engine.sampling.choices import ChoiceScorer
from fireside.runtime.engine.sampling.sampler import log_softmax


def search(choices, pieces, row_after, max_tokens=99):
    """Return each choice's probability, and how many rows of logits the search read."""
    logit_probe = ChoiceScorer(choices, lambda token: pieces[token].encode()).logprobs(
        row_after([]), max_tokens
    )
    row, rows = None, 1
    try:
        while True:
            row, rows = row_after(logit_probe.send(row)), rows + 1
    except StopIteration as end:
        return {choice: math.exp(logprob) for choice, logprob in end.value.items()}, rows


def model(pieces, probs):
    """`probs` has the next pieces' probabilities, by the text so far."""

    def row_after(tokens):
        likely = probs.get("".join(pieces[token] for token in tokens), {})
        return np.log([likely.get(piece, 1e-9) for piece in pieces]).astype(np.float32)

    return row_after


@pytest.mark.parametrize("seed", range(30))
def test_the_likeliest_choice_wins_with_its_probability(seed):
    rng, pieces = random.Random(seed), ["1", "2", "3", "12", "23", "31", "x"]
    choices = list({"".join(rng.choices("123", k=3)) for _ in range(4)})

    def row_after(tokens):
        noise = np.random.default_rng(zlib.crc32(repr((seed, tokens)).encode()))
        return (3 * noise.normal(size=len(pieces))).astype(np.float32)

    def likelihood(rest, tokens=()):
        if not rest:
            return 1
        probs = np.exp(log_softmax(row_after(list(tokens))))
        return sum(
            probs[token] * likelihood(rest[len(piece) :], (*tokens, token))
            for token, piece in enumerate(pieces)
            if rest.startswith(piece)
        )

    exact = {choice: likelihood(choice) for choice in choices}
    found, _ = search(choices, pieces, row_after)
    best = max(exact, key=exact.get)
    assert max(found, key=found.get) == best
    assert found[best] == pytest.approx(exact[best] / sum(exact.values()), abs=0.02)


def test_a_likely_first_token_does_not_make_its_choice_likely():
    pieces = ["The", "rmal", " answer", "Solar"]
    probs = {"": {"The": 0.8, "Solar": 0.2}, "The": {" answer": 0.999, "rmal": 0.001}}
    found, _ = search(["Thermal", "Solar"], pieces, model(pieces, probs))
    assert found["Solar"] > 0.99


def test_capitals_and_a_leading_space_count_for_the_choice_in_one_step():
    pieces = ["good", "bad", "Bad", " BAD", " bad"]
    probs = {"": {"good": 0.4, "bad": 0.1, "Bad": 0.3, " bad": 0.2}}
    found, rows = search(["good", "bad"], pieces, model(pieces, probs))
    assert (found, rows) == (pytest.approx({"good": 0.4, "bad": 0.6}), 1)
    found, _ = search(["bad", "Bad"], pieces, model(pieces, probs))
    assert found == pytest.approx({"bad": 0.5, "Bad": 0.5})


def test_a_choice_may_be_a_prefix_of_another():
    pieces = ["1", "0", "."]
    probs = {"": {"1": 1}, "1": {"0": 0.3, ".": 0.7}}
    found, _ = search(["1", "10"], pieces, model(pieces, probs))
    assert found == pytest.approx({"1": 0.7, "10": 0.3})


def test_a_choice_is_found_among_the_unlikeliest_tokens_and_within_the_limit():
    pieces = [*(f"w{n}" for n in range(1000)), "a", "b"]
    row = np.array([*[0] * 1000, -50, -40], np.float32)
    assert search(["a", "b"], pieces, lambda _: row)[0]["b"] > 0.99
    found, rows = search(["a" * 500, "b" * 500], pieces, lambda _: row, max_tokens=3)
    assert found["b" * 500] > 0.99 and rows == 3
