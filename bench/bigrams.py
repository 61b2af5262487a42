"""Made-up weights under which a real shape follows each word with one of two, about 3 to 1.

Such a model writes text that does not repeat, as prose does not. Its draft head knows the likelier
word, and so is right about 75% of the time, and always when sampling is greedy.
"""

import math
from dataclasses import replace
from functools import cache
from pathlib import Path
from random import Random

import numpy as np

from bench.servers import SAMPLING
from bench.shapes import MARKS, ModelShape, words

# The logits of the likelier successor and of the other. All other words' are near zero.
LOGIT = 24.0
SECOND = LOGIT - SAMPLING["temperature"] * math.log(3)
# A successor is never a mark, nor the bare space that follows the marks.
FIRST = len(MARKS) + 1


def write(shape: ModelShape, path: Path) -> Path:
    """The output matrix is no longer tied to the embeddings, but a step reads only one of them."""
    (size, width), _ = tensor = shape.tensors["token_embd.weight"]
    # Words come in pairs. A pair has a random code, which is the embedding of the words that it
    # follows, and its own two output rows. One code for both keeps their odds exact.
    pairs = _pairs(size)
    codes = np.random.default_rng(0).integers(0, 2, (pairs, width), np.int8) * 2 - 1
    output = np.zeros((size, width), np.float16)
    output[FIRST : FIRST + pairs] = codes
    output[FIRST + pairs : FIRST + 2 * pairs] = codes * np.float16(SECOND / LOGIT)
    values = {"token_embd.weight": codes[_next_pair(size)], "output.weight": output}
    values["output_norm.weight"] = np.full(width, LOGIT / width)
    for name in shape.tensors:
        if "eh_proj" in name:
            # The head reads its token, and ignores the hidden row.
            values[name] = np.eye(width, 2 * width)
    return replace(shape, tensors=shape.tensors | {"output.weight": tensor}).write(path, values)


def passage(size: int, random: Random, length: int) -> list[str]:
    """What the model says greedily after a random word, that word first."""
    spellings, tokens = _spellings(size), [random.randrange(FIRST, size)]
    while len(tokens) < length:
        tokens.append(FIRST + int(_next_pair(size)[tokens[-1]]))
    return [spellings[token - len(MARKS)].removeprefix("▁") for token in tokens]


_spellings = cache(words)


def _pairs(size: int) -> int:
    return (size - FIRST) // 2


@cache
def _next_pair(size: int) -> np.ndarray:
    """The pair that follows each token. Marks and raw bytes go on as words do."""
    random = np.random.default_rng(1)
    after_words = np.concatenate([random.permutation(_pairs(size)) for _ in range(2)])
    return np.roll(np.resize(after_words, size), FIRST)
