"""Synthetic weights that make a bigram model: each word has two successors, at odds of 3 to 1.

Like prose, its text does not repeat. Its draft head predicts the likelier
successor, and so is right about 75% of the time, and always when sampling is greedy.

Like a trained model, it mostly says words from the start of its vocabulary. One word in 14 is a
rare one, which a head's shortlist is unlikely to hold. That is the rate at which a shortlist lacks
the next token of SmolLM3's Russian. In its English and its code, the rate is under one in 60.
"""

import math
from dataclasses import replace
from functools import cache
from pathlib import Path
from random import Random

import numpy as np

from bench.servers import SAMPLING
from bench.shapes import RESERVED_TOKENS, ModelShape, words

# The logits of the likelier successor and of the other. All other words' are near zero.
TOP_LOGIT = 24.0
SECOND_LOGIT = TOP_LOGIT - SAMPLING["temperature"] * math.log(3)
# Successors start after the reserved tokens and the bare space.
FIRST_WORD = len(RESERVED_TOKENS) + 1
# It uses every word before this token, and enough later ones to be this fraction of its text.
FIRST_RARE_WORD = 16384
RARE_FRACTION = 1 / 14


def write(shape: ModelShape, path: Path) -> Path:
    """Write `shape` as a bigram model.

    This unties the output matrix from the embeddings, but a step reads only one of the two.
    """
    (vocab_size, width), _ = tensor = shape.tensors["token_embd.weight"]
    # Words come in pairs. A pair has a random code, which is the embedding of the words that it
    # follows, and its own two output rows. One code for both keeps their odds exact.
    num_pairs = _num_pairs(vocab_size)
    codes = np.random.default_rng(0).integers(0, 2, (num_pairs, width), np.int8) * 2 - 1
    output = np.zeros((vocab_size, width), np.float16)
    paired = output[FIRST_WORD : FIRST_WORD + 2 * num_pairs]
    paired[0::2] = codes
    paired[1::2] = codes * np.float16(SECOND_LOGIT / TOP_LOGIT)
    values = {"token_embd.weight": codes[_next_pair(vocab_size)], "output.weight": output}
    values["output_norm.weight"] = np.full(width, TOP_LOGIT / width)
    for name in shape.tensors:
        if "eh_proj" in name:
            # The draft head uses its token's embedding, and ignores the hidden state.
            values[name] = np.eye(width, 2 * width)
    return replace(shape, tensors=shape.tensors | {"output.weight": tensor}).write(path, values)


def passage(vocab_size: int, random: Random, length: int) -> list[str]:
    """Return a random word, followed by the model's greedy continuation of it."""
    spellings, tokens = _spellings(vocab_size), [random.randrange(FIRST_WORD, vocab_size)]
    while len(tokens) < length:
        tokens.append(FIRST_WORD + 2 * int(_next_pair(vocab_size)[tokens[-1]]))
    return [spellings[token - len(RESERVED_TOKENS)].removeprefix("▁") for token in tokens]


_spellings = cache(words)


def _num_pairs(vocab_size: int) -> int:
    return (vocab_size - FIRST_WORD) // 2


@cache
def _next_pair(vocab_size: int) -> np.ndarray:
    """Return the pair of successors for each token, reserved tokens included."""
    random = np.random.default_rng(1)
    num_common = _num_pairs(FIRST_RARE_WORD)
    num_rare = round(num_common * RARE_FRACTION / (1 - RARE_FRACTION))
    rare = random.choice(np.arange(num_common, _num_pairs(vocab_size)), num_rare, replace=False)
    used = random.permutation(np.concatenate([np.arange(num_common), rare]))
    next_pair = random.choice(used, vocab_size)
    # The likelier words form one cycle, so that a greedy reply does not repeat.
    next_pair[FIRST_WORD + 2 * used] = np.roll(used, -1)
    next_pair[FIRST_WORD + 2 * used + 1] = random.permutation(used)
    return next_pair
