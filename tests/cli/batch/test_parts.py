"""Cutting long input into parts."""

import random
from pathlib import Path

import pytest

from fireside.cli.batch.parts import _take_part
from fireside.cli.inputs.compose import quote_text


def test_every_character_is_in_one_part_under_its_files_name():
    rng = random.Random(6)
    for _ in range(200):
        pieces = ["1", "23", "4567890" * 9, " ", ". ", "\n", "\n\n", "```"]
        texts = {f"{name}.md": "".join(rng.choices(pieces, k=rng.randint(1, 60))) for name in "abc"}
        stack = [quote_text(Path(name), text) for name, text in reversed(texts.items())]
        found = dict.fromkeys(texts, "")
        while stack:
            taken, stack = _take_part(stack, max_chars := rng.randint(100, 400))
            assert 0 < len("\n\n".join(taken)) <= max_chars
            for part in taken:
                name, fence, *lines, end = part.split("\n")
                assert fence == end
                found[name.removesuffix(":")] += "".join(lines)
        assert found == {name: text.replace("\n", "") for name, text in texts.items()}


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx", None])
def test_each_part_of_a_table_has_its_header_and_no_row_comes_twice(name):
    rows = [f"{number},1,2" for number in range(300)]
    text = "\n".join(["id,in,out", *rows])
    if name == "t.xlsx":
        text = f"## Other\na,b\n\n## Money\nTitle,,\n{text}"
    stack, lines = [quote_text(Path(name), text) if name else text], []
    while stack:
        [part], stack = _take_part(stack, 400)
        assert part.count("id,in,out") == 1
        lines += part.split("\n")
    assert [line for line in lines if line in rows] == rows
