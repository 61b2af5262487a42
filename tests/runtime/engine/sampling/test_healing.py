"""Token healing, with real vocabularies."""

import random

import numpy as np
import pytest

from fireside.runtime.engine.sampling.healing import heal
from fireside.runtime.ipc.jobs import Piece
from tests.runtime.llama.test_vocabulary import vocabulary

NAMES = ["starcoder", "qwen2", "llama-spm", "deepseek-coder"]
BEFORE = [7, 8]


def heal_line(vocab, typed):
    prompt, healer = heal(vocab, BEFORE + vocab.tokenize_literal(typed, spaced=False), typed)
    assert prompt[: len(BEFORE)] == BEFORE
    return prompt[len(BEFORE) :], healer


def allowed(vocab, healer):
    row = np.zeros(vocab.size, np.float32)
    healer.mask_logits(row)
    return np.flatnonzero(row == 0).tolist()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "line", ["    return a + b", "\t\treturn value", " " * 44 + "import os", 'x = "日本語 🙂"']
)
def test_the_lines_canonical_tokens_are_allowed_at_every_cursor_position(name, line):
    vocab = vocabulary(name)
    whole = vocab.tokenize_literal(line, spaced=False)
    indent = len(line) - len(line.lstrip())
    for cursor in [0, *range(indent, len(line) + 1)]:
        kept, healer = heal_line(vocab, line[:cursor])
        assert kept == whole[: len(kept)], cursor
        reply = b""
        for token in whole[len(kept) :]:
            assert token in allowed(vocab, healer), cursor
            reply += healer.trim(Piece(0, vocab.piece(token), False)).data
        assert reply.decode() == line[cursor:]


@pytest.mark.parametrize("name", NAMES)
def test_whatever_is_sampled_spells_the_removed_text_again(name):
    vocab, rng = vocabulary(name), random.Random(name)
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
        typed = "".join(rng.choices(parts, k=rng.randint(1, 5)))
        tokens, healer = heal_line(vocab, typed)
        reply = b""
        while healer.pending:
            tokens.append(rng.choice(allowed(vocab, healer)))
            reply += healer.trim(Piece(0, vocab.piece(tokens[-1]), False)).data
        sent = b"".join(map(vocab.piece, vocab.tokenize_literal(typed, spaced=False)))
        assert b"".join(map(vocab.piece, tokens)) == sent + reply
        assert not vocab.special.intersection(tokens)


def test_a_word_cannot_be_split_into_smaller_tokens_than_its_canonical_ones():
    vocab = vocabulary("starcoder")
    kept, healer = heal_line(vocab, "x = ret")
    assert vocab.decode(kept) == "x ="
    assert all(vocab.piece(token).startswith(b" ret") for token in allowed(vocab, healer))
