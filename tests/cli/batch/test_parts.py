"""Cutting long input into parts."""

import random
from pathlib import Path

from fireside.cli.batch.parts import _take
from fireside.cli.inputs.compose import quoted


def test_every_character_is_in_one_part_under_its_files_name():
    chance = random.Random(6)
    for _ in range(200):
        pieces = ["1", "23", "4567890" * 9, " ", ". ", "\n", "\n\n", "```"]
        texts = {
            f"{name}.md": "".join(chance.choices(pieces, k=chance.randint(1, 60))) for name in "abc"
        }
        waiting = [quoted(Path(name), text) for name, text in reversed(texts.items())]
        found = dict.fromkeys(texts, "")
        while waiting:
            taken, waiting = _take(waiting, size := chance.randint(100, 400))
            assert 0 < len("\n\n".join(taken)) <= size
            for part in taken:
                name, fence, *lines, end = part.split("\n")
                assert fence == end
                found[name.removesuffix(":")] += "".join(lines)
        assert found == {name: text.replace("\n", "") for name, text in texts.items()}
