"""Loops in a thought are found, and text that repeats by nature is left alone."""

import inspect
import random
import re
import tarfile
from pydoc_data.topics import topics

import pytest

from fireside.runtime.engine.sampling.loops import LoopDetector

# SmolLM3's words, on a problem that it could not make up its mind about.
LOOPING_THOUGHT = (
    "But he only spent 50k. So the value increased by 120k, but he spent 50k. {word}, this is a "
    "contradiction. Therefore, perhaps the problem is intended to say that the value increased by "
    "more than the repairs.\n\n"
)


def tokens_until_loop(text):
    """None if no loop is found."""
    detector = LoopDetector()
    for count, piece in enumerate(re.findall(r" ?[^\W\d]+|\d{1,3}|\s+|.", text), 1):
        detector.add(hash(piece), piece)
        if detector.is_looping:
            return count
    return None


@pytest.mark.parametrize(
    "unit", ["hm ", "Wait, let me check that again. ", "等等，再想想。", LOOPING_THOUGHT]
)
def test_an_exact_loop_is_found_soon(unit):
    assert tokens_until_loop(unit * 1000) < 600


@pytest.mark.parametrize("seed", range(5))
def test_a_loop_whose_words_or_numbers_vary_is_found(seed):
    rng = random.Random(seed)
    words = ["Therefore", "Hmm", "So", "Wait", "Again", "Thus", "Still", "Well"]
    for vary in [lambda n: rng.choice(words), lambda n: f"Attempt {n}"]:
        assert (
            tokens_until_loop("".join(LOOPING_THOUGHT.format(word=vary(n)) for n in range(100)))
            < 1000
        )


@pytest.mark.parametrize("text", ["```\n" + "x = 1\n" * 5000, "| 0 | 0 |\n" * 5000, "0, " * 5000])
def test_an_endless_table_or_program_is_found_in_the_end(text):
    assert tokens_until_loop(text) < 2500


POEM = "".join(f"The {word} is falling on the quiet town,\n" for word in ["rain", "snow", "dusk"])
NOT_LOOPS = {
    "table": "".join(f"| {n} | in stock | standard shipping | no discount |\n" for n in range(80)),
    "matrix": "".join(f"{'0 ' * n}1 {'0 ' * (19 - n)}\n" for n in range(20)),
    "list": "".join(f"{n}. Check that the door of the room is locked.\n" for n in range(1, 60)),
    "sums": "".join(f"{a} * {b} = {a * b}\n" for a in range(1, 21) for b in range(1, 21)),
    "trial division": "".join(f"Is 9973 divisible by {n}? No, it is not.\n" for n in range(2, 100)),
    "code": "```python\n"
    + "".join(f"if day == {n}:\n    print('the shop is open as usual')\n" for n in range(60)),
    "three drafts": f"{topics['assert']}{POEM}Let me write that again.\n" * 3,
    "real prose": "".join(dict.fromkeys(topics[name] for name in ["types", "specialnames"])),
    "real code": f"```\n{inspect.getsource(tarfile)}```",
}


@pytest.mark.parametrize("name", NOT_LOOPS)
def test_tables_lists_and_code_are_not_taken_for_loops(name):
    assert tokens_until_loop(NOT_LOOPS[name]) is None
