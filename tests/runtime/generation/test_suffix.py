"""Where a reply that fills a gap ends. `|` marks the gap."""

import random

import pytest

from fireside.runtime.generation.suffix import SuffixFilter

ADD = "def add(a, b):\n    |\n\nprint(add(1, 2))\n"
LONG = "x = |\nfirst()\nsecond()\nthird()\nfourth()\n"
BLOCK = "int f() {\n    |\n}\n"
CHECK = "\n\tif err != nil {\n\t\treturn err\n\t}"


def filter_reply(file, reply):
    """Filter the reply whole, by characters and in random pieces. All must agree."""
    rng, results = random.Random(0), set()
    for sizes in [[len(reply)], [1], [1, 2, 5], [0, 3, 9]]:
        gap, rest, passed = SuffixFilter(*file.split("|")), reply, ""
        while rest:
            size = rng.choice(sizes)
            passed, rest = passed + gap.feed(rest[:size]), rest[size:]
        results.add(passed + gap.finish())
    [result] = results
    return result


@pytest.mark.parametrize(
    ("file", "middle", "repeat"),
    [
        (ADD, "return a + b", "\n\nprint(add(1, 2))\n"),
        (ADD, "return a + b", "\n\nprint(add(1, 2))"),
        (ADD, "return a + b", "\n  \n\n\nprint(add(1, 2)) \nprint(add(3, 4))"),
        (ADD.replace("\n", "\r\n"), "return a + b", "\r\n\r\nprint(add(1, 2))\r\nmore"),
        (LONG, "1", "\nfirst()\nsecond()\nthird()\nother()"),
        # A limit on tokens ends the reply inside the repeat.
        (LONG, "1", "\nfirst()\nsecond()\nthi"),
        ("a = 1\n|print(a, b)\n", "b = 2\n", "print(a, b)\nc = 3"),
        ("if a:\n    |print(a, b)\n", "b = 2\n    ", "print(a, b)\n"),
        ("if a:\n    b = |    print(a, b)\n", "2\n", "    print(a, b)\n"),
        ("a = 1\n|\nprint(a + 1)\n", "", "print(a + 1)\n"),
        ("if a:\n    |print(a + 1)\n", "", "print(a + 1)\n"),
        ('greet("|", name="日本語")\n', "héllo", '", name="日本語")\nmore'),
        ("print(|)\n", "len(x)", ")"),
        # As Granite 3.3 wrote them.
        (BLOCK, "return a + b;", "\n}\n```\n\nThe `add` function takes two integers as input"),
        ("print(len(|))\n", "set(names)", "))\n```\n\nThis code uses the `set()`"),
        ("    total = |\n    count = len(xs)\n", "sum(xs)", "\n    count = len(xs)\n"),
        (BLOCK, "if (x) {\n        y();\n    }", "\n}\n"),
    ],
)
def test_a_repeat_of_the_suffix_is_dropped(file, middle, repeat):
    assert filter_reply(file, middle + repeat) == middle


@pytest.mark.parametrize(
    ("file", "middle"),
    [
        (ADD, "return a + b\n"),
        (ADD, "return a + b\n\nprint(add(0, 0))"),
        (ADD, "return a + b\n\nprint(add(1, 2)) # three\n"),
        (ADD, "return a + b\n\nprint(add(1, "),
        (ADD, "print(add(1, 2))"),
        (LONG, "1\nfirst()\nsecond()\nother()"),
        ("\t|" + CHECK + "\n\treturn nil\n", "err := f()" + CHECK + "\n\terr = g()"),
        (BLOCK, "return 1;\n}\n\nint g() {\n    return 2;"),
        ("a {\n|\n}\n", "b {\nc\n}"),
        ("class A\n|\nend\n", "def f\nend"),
        ("print(|)\n", "len(x)"),
        ("print(len(|)\n", "x)"),
        # The editor has sent only a part of the file.
        ("|\n}\n", "b {\nc\n}"),
        ("a = |", "1\n\n"),
    ],
)
def test_a_middle_that_only_resembles_the_suffix_is_kept(file, middle):
    assert filter_reply(file, middle) == middle


def test_text_is_buffered_only_while_it_may_be_the_suffix():
    gap = SuffixFilter(*ADD.split("|"))
    pieces = ["return", " 1\n", "print(", "0)", "\nprint(add(1, 2))", "\n"]
    assert [gap.feed(piece) for piece in pieces] == ["return", " 1", "", "\nprint(0)", "", ""]
    assert gap.found
