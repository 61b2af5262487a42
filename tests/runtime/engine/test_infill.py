"""The prompt for a gap, with real vocabularies."""

import random

import pytest
from msgspec import structs

from fireside.runtime.core.requests import Infill, Snippet
from fireside.runtime.engine.infill import LINE_ROUNDING_TOKENS, infill_prompt
from tests.runtime.llama.test_vocabulary import vocabulary

GAP = Infill("import os\n\ndef home():\n    return os.", "\n\nprint(home())\n")


def prompt(name, gap, max_tokens=10_000):
    vocab = vocabulary(name)
    return infill_prompt(vocab, vocab.fim(), gap, max_tokens)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("starcoder", "<fim_prefix>{}<fim_suffix>{}<fim_middle>{}"),
        (
            "deepseek-coder",
            "<｜begin▁of▁sentence｜><｜fim▁begin｜>{}<｜fim▁hole｜>{}<｜fim▁end｜>{}",
        ),
    ],
)
def test_the_models_own_markers_frame_the_text_and_the_cursors_line_comes_last(name, layout):
    text = layout.format("import os\n\ndef home():\n", GAP.suffix, "    return os.")
    assert prompt(name, GAP).tokens == vocabulary(name).tokenize(text, special=True)


def test_snippets_come_first_under_their_names_where_the_model_can_separate_files():
    vocab, gap = vocabulary("refact"), Infill("a\n", "c", [Snippet("x = 1\n", "x.py")])
    [separator] = vocab.tokenize("<filename>", special=True)
    tokens = infill_prompt(vocab, vocab.fim()._replace(separator=separator), gap, 100).tokens
    start = "<reponame>myproject\n<filename>x.py\nx = 1\n<filename>filename\n<fim_prefix>a"
    assert vocab.decode(tokens).startswith(start)
    assert "snippet ---\n\nx = 1\n<fim_prefix>" in vocab.decode(prompt("refact", gap).tokens)


@pytest.mark.parametrize("name", ["starcoder", "deepseek-coder"])
def test_a_marker_in_the_code_stays_text(name):
    vocab = vocabulary(name)
    marker = vocab.decode([vocab.fim().middle])
    tokens = prompt(name, Infill(f"{marker}\n{marker}", marker, [Snippet(marker, marker)])).tokens
    assert tokens.count(vocab.fim().middle) == 1
    assert vocab.decode(tokens).count(marker) == 5


def test_a_truncated_prompt_fits_and_keeps_what_is_nearest_the_cursor():
    rng, vocab = random.Random(0), vocabulary("starcoder")

    def lines():
        return "".join(f"v{n} = {n}\n" for n in range(rng.choice([0, 3, 30, 100])))

    for _ in range(200):
        snippets = [Snippet(f"{lines()}# {n}\n") for n in range(rng.randint(0, 3))]
        gap = Infill(f"{lines()}above\nhere", f"below\n{lines()}", snippets, truncate=True)
        max_tokens = rng.randint(2 * LINE_ROUNDING_TOKENS, 1500)
        whole = prompt("starcoder", structs.replace(gap, truncate=False), max_tokens).tokens
        tokens, truncated = prompt("starcoder", gap, max_tokens)
        text = vocab.decode(tokens)
        assert len(tokens) <= max_tokens and truncated == (tokens != whole) == (
            len(whole) > max_tokens
        )
        assert "above\n<fim_suffix>below\n" in text and text.endswith("<fim_middle>here")
        kept = [f"# {n}\n" in text for n in range(len(snippets))]
        assert kept == sorted(kept)


def test_typing_does_not_move_the_point_of_truncation():
    code = "value = 1\n" * 500
    first, later = (
        prompt("starcoder", Infill(code + typed, code, truncate=True), 500).tokens
        for typed in ["print", "print(value, value)"]
    )
    assert later[: len(first)] == first
