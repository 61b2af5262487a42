"""Token healing, with real vocabularies."""

import random

import numpy as np
import pytest

from fireside.runtime.engine.sampling.healing import heal
from fireside.runtime.ipc.jobs import Piece
from tests.runtime.llama.test_vocabulary import vocabulary

NAMES = ["starcoder", "qwen2", "llama-spm", "deepseek-coder"]
BEFORE = [7, 8]


def healed(words, typed):
    prompt, healing = heal(words, BEFORE + words.literal(typed, spaced=False), typed)
    assert prompt[: len(BEFORE)] == BEFORE
    return prompt[len(BEFORE) :], healing


def allowed(words, healing):
    row = np.zeros(words.size, np.float32)
    healing.restrict(row)
    return np.flatnonzero(row == 0).tolist()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "line", ["    return a + b", "\t\treturn value", " " * 44 + "import os", 'x = "日本語 🙂"']
)
def test_wherever_the_cursor_is_the_line_can_have_its_own_tokens(name, line):
    words = vocabulary(name)
    whole = words.literal(line, spaced=False)
    indent = len(line) - len(line.lstrip())
    for cursor in [0, *range(indent, len(line) + 1)]:
        kept, healing = healed(words, line[:cursor])
        assert kept == whole[: len(kept)], cursor
        reply = b""
        for token in whole[len(kept) :]:
            assert token in allowed(words, healing), cursor
            reply += healing.trim(Piece(0, words.piece(token), False)).data
        assert reply.decode() == line[cursor:]


@pytest.mark.parametrize("name", NAMES)
def test_whatever_is_sampled_spells_the_removed_text_again(name):
    words, chance = vocabulary(name), random.Random(name)
    parts = [
        " ",
        "    ",
        "\t",
        "\r",
        "ret",
        "urn",
        "é",
        "日",
        "🙂",
        "(",
        "0",
        "</s>",
        "<fim_middle>",
    ]
    for _ in range(100):
        typed = "".join(chance.choices(parts, k=chance.randint(1, 5)))
        tokens, healing = healed(words, typed)
        reply = b""
        while healing.pending:
            tokens.append(chance.choice(allowed(words, healing)))
            reply += healing.trim(Piece(0, words.piece(tokens[-1]), False)).data
        sent = b"".join(map(words.piece, words.literal(typed, spaced=False)))
        assert b"".join(map(words.piece, tokens)) == sent + reply
        assert not words.special.intersection(tokens)


def test_a_word_cannot_be_spelt_in_smaller_pieces_than_its_own():
    words = vocabulary("starcoder")
    kept, healing = healed(words, "x = ret")
    assert words.decode(kept) == "x ="
    assert all(words.piece(token).startswith(b" ret") for token in allowed(words, healing))
