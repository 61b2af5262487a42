"""The prompt for a gap, with real vocabularies."""

import random

import pytest
from msgspec import structs

from fireside.runtime.core.requests import Infill, Snippet
from fireside.runtime.engine.infill import STEP, infill_prompt
from tests.runtime.llama.test_vocabulary import vocabulary

GAP = Infill("import os\n\ndef home():\n    return os.", "\n\nprint(home())\n")


def prompt(name, gap, room=10_000):
    words = vocabulary(name)
    return infill_prompt(words, words.fim(), gap, room)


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
    words, gap = vocabulary("refact"), Infill("a\n", "c", [Snippet("x = 1\n", "x.py")])
    [separator] = words.tokenize("<filename>", special=True)
    tokens = infill_prompt(words, words.fim()._replace(separator=separator), gap, 100).tokens
    start = "<reponame>myproject\n<filename>x.py\nx = 1\n<filename>filename\n<fim_prefix>a"
    assert words.decode(tokens).startswith(start)
    assert "snippet ---\n\nx = 1\n<fim_prefix>" in words.decode(prompt("refact", gap).tokens)


@pytest.mark.parametrize("name", ["starcoder", "deepseek-coder"])
def test_a_marker_in_the_code_stays_text(name):
    words = vocabulary(name)
    marker = words.decode([words.fim().middle])
    tokens = prompt(name, Infill(f"{marker}\n{marker}", marker, [Snippet(marker, marker)])).tokens
    assert tokens.count(words.fim().middle) == 1
    assert words.decode(tokens).count(marker) == 5


def test_a_cut_prompt_fits_and_keeps_what_is_nearest_the_cursor():
    chance, words = random.Random(0), vocabulary("starcoder")

    def lines():
        return "".join(f"v{n} = {n}\n" for n in range(chance.choice([0, 3, 30, 100])))

    for _ in range(200):
        snippets = [Snippet(f"{lines()}# {n}\n") for n in range(chance.randint(0, 3))]
        gap = Infill(f"{lines()}above\nhere", f"below\n{lines()}", snippets, truncate=True)
        room = chance.randint(2 * STEP, 1500)
        whole = prompt("starcoder", structs.replace(gap, truncate=False), room).tokens
        tokens, truncated = prompt("starcoder", gap, room)
        text = words.decode(tokens)
        assert len(tokens) <= room and truncated == (tokens != whole) == (len(whole) > room)
        assert "above\n<fim_suffix>below\n" in text and text.endswith("<fim_middle>here")
        kept = [f"# {n}\n" in text for n in range(len(snippets))]
        assert kept == sorted(kept)


def test_typing_does_not_move_the_cut():
    code = "value = 1\n" * 500
    first, later = (
        prompt("starcoder", Infill(code + typed, code, truncate=True), 500).tokens
        for typed in ["print", "print(value, value)"]
    )
    assert later[: len(first)] == first
