"""Markdown as it streams: what the rows say, and that the split into pieces never matters."""

import random
import re

import pytest
from rich.console import Console

from fireside.cli.terminal.markdown import CodeBlock, Markdown

SAMPLE = """\
# Title

Some **bold**, *slanted* and `coded` words, with [a link](https://example.org/a).

1. First, which is long enough to be wrapped at forty columns
   - inner
> quoted

| Name | Size |
|------|-----:|
| 東京 | 14 |

```python
def f():
    '''one
    for two'''
    return 1
```
"""


def render(pieces, width=40):
    markdown = Markdown(Console(width=width))
    rows = []
    for piece in pieces:
        rows += markdown.feed(piece)
        markdown.pending()
    return rows + markdown.finish()


def plain(text, width=80):
    return [row.plain.rstrip() for row in render([text], width)]


def colour(row, word):
    found = row.get_style_at_offset(Console(), row.plain.index(word)).color
    return found and found.name


def test_bold_may_end_inside_a_word_but_python_keeps_its_stars():
    assert plain("**F**ederal **B**ureau, **Note:**text") == ["Federal Bureau, Note:text"]
    code = "f(**a,**b), g(**c, **d), 2**3**4"
    assert plain(code) == [code]


def test_each_kind_of_block_is_rendered():
    assert plain(SAMPLE, 40) == [
        "Title",
        "",
        "Some bold, slanted and coded words,",
        "with a link (https://example.org/a).",
        "",
        "1. First, which is long enough to be",
        "   wrapped at forty columns",
        "   • inner",
        "│ quoted",
        "",
        "Name   Size",
        "───────────",
        "東京     14",
        "",
        "── python " + "─" * 29,
        "def f():",
        "    '''one",
        "    for two'''",
        "    return 1",
        "─" * 39,
    ]


def test_a_string_stays_a_string_across_lines():
    rows = render([SAMPLE])
    assert colour(rows[-3], "for") == "green"
    assert colour(rows[-2], "return") == "magenta"


@pytest.mark.parametrize(
    "line",
    [
        "Use List<String> or <div>, as in <think>x</think>.",
        "2*3*4 and 2**3 + 4**5 and a * b * c",
        "__init__ calls snake_case_name(*args, **kwargs)",
        r"\(x^2\) is in C:\Users\me",
        "[bold red]not rich markup[/] :smile: a[i](x) &#27;[2J",
        "| not | a table",
    ],
)
def test_text_that_only_looks_like_markup_is_kept(line):
    assert plain(line) == [line]


def test_bold_may_end_at_chinese_punctuation():
    assert plain("**注意：**这是") == ["注意：这是"]


def test_a_longer_fence_holds_a_shorter_one():
    assert plain("````md\n```\n**x**\n```\n````")[1:-1] == ["```", "**x**", "```"]


def test_a_block_may_open_after_a_sentence_and_hold_another():
    prose, _, *code, _, last = plain("Here: ```md\n```sh\n**x**\n```\n```\n**Bye**")
    assert (prose, code, last) == ("Here:", ["```sh", "**x**", "```"], "Bye")


def test_an_unfinished_span_shows_no_marks():
    markdown = Markdown(Console(width=40))
    for piece in ["a ", "*", "*", "b", " c", "*", "*", " `", "d"]:
        markdown.feed(piece)
        assert not re.search("[*`]", markdown.pending()[0].plain)


@pytest.mark.parametrize("seed", range(4))
def test_any_text_in_any_pieces_gives_the_same_rows_and_loses_no_letter(seed):
    rng = random.Random(seed)
    marks = [*"*_`|#>-~\\[]() \t", "**", "\n", "\n", "\n\n", "\n```\n", "\n|-|-|\n", "\n| ", "1. "]
    for _ in range(60):
        pieces = rng.choices([*marks, *"xyz" * 4, "漢", "\x1b[2J", "\x9b", "\r"], k=60)
        text, width = "".join(pieces), rng.choice([8, 20, 80])
        cuts = sorted(rng.sample(range(len(text)), 20))
        rows = render([text], width)
        assert rows == render(
            [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], width
        )
        shown = "".join(row.plain for row in rows)
        assert sorted(re.findall("[xyz漢]", shown)) == sorted(re.findall("[xyz漢]", text))
        assert not re.search("[\x1b\x9b\r]", shown)


def test_work_for_a_frame_does_not_grow_with_the_reply():
    markdown = Markdown(Console(width=80))
    markdown.feed("word " * 50_000)
    assert len(markdown.pending()) < 100
    markdown.feed("\n|a|b|\n|-|-|\n" + "|1|2|\n" * 500)
    assert len(markdown.pending()) < 30
    markdown.feed("\n```python\n'''\n" + "an endless string\n" * 600)
    assert isinstance(markdown.code, CodeBlock)
    assert len(markdown.code.lexer_context) <= 8000
