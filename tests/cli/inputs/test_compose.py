"""Putting the user's message together."""

import random

from fireside.cli.fences import first_code_block
from fireside.cli.inputs.compose import quote_file


def test_any_quoted_file_is_one_code_block(tmp_path):
    rng = random.Random(2)
    for _ in range(200):
        text = "a" + "".join(rng.choices(["`", "```", "\n", "~~~", " ", "x"], k=12)) + "z"
        (tmp_path / "f").write_text(text)
        assert first_code_block(quote_file(tmp_path / "f")) == text
