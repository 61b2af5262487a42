"""Which of the words after `-f` are files, and which the model or the prompt."""

from pathlib import Path

import pytest

from fireside.cli import root
from fireside.runtime.core.errors import InvalidRequest


@pytest.fixture(autouse=True)
def folder(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "a.py", "b.py", "Makefile", "My Notes.md", "x.png":
        Path(name).write_text("x")


def parsed(*args):
    top = root.build_command()
    values = top.get_command(None, "chat").make_context("chat", list(args)).params
    arguments = [values["model"], *(values["words"] or [])]
    return list(map(str, values["files"])), list(filter(None, arguments))


@pytest.mark.parametrize(
    ("args", "files", "arguments"),
    [
        (["m", "-f", "a.py", "Makefile", "Do they?"], ["a.py", "Makefile"], ["m", "Do they?"]),
        (["m", "-f", "a.py", "My Notes.md"], ["a.py", "My Notes.md"], ["m"]),
        (["m", "-f", "a.py", "summarise"], ["a.py"], ["m", "summarise"]),
        (["m", "-f", "a.py", "总结一下"], ["a.py"], ["m", "总结一下"]),
        (["m", "-f", "a.py", "Explain a.py"], ["a.py"], ["m", "Explain a.py"]),
        (["m", "-f", "My Notes.md", "Sum up Notes.md"], ["My Notes.md"], ["m", "Sum up Notes.md"]),
        (["m", "-f", "a.py", "Why so?", "-i", "x.png", "x.png"], ["a.py"], ["m", "Why so?"]),
        (["m", "what", "now", "--file=a.py", "b.py"], ["a.py", "b.py"], ["m", "what", "now"]),
        (["m", "-fa.py", "b.py", "--", "what", "now"], ["a.py", "b.py"], ["m", "what", "now"]),
        (["-f", "a.py", "smollm2", "what", "now"], ["a.py"], ["smollm2", "what", "now"]),
        # A missing file stays a file, which cannot be read.
        (["m", "-f", "a.py", "c.py", "Do they?"], ["a.py", "c.py"], ["m", "Do they?"]),
        (["m", "-f", "a.py", "src/c"], ["a.py", "src/c"], ["m"]),
    ],
)
def test_the_plain_reading_is_taken(args, files, arguments):
    assert parsed(*args) == (files, arguments)


@pytest.mark.parametrize(
    "args",
    [
        ["m", "-f", "a.py", "Makefil", "Do these agree?"],
        ["-f", "a.py", "Makefil", "Do these agree?"],
        ["m", "-f", "a.py", "Makefil"],
        ["m", "-f", "a.py", "LICENSE", "do", "these", "agree"],
        ["m", "Do these agree?", "-f", "a.py", "LICENSE"],
        ["m", "-f", "a.py", "LICENSE", "--json", "Do these agree?"],
        ["m", "-f", "a.py", "LICENSE", "-i", "x.png", "Do these agree?"],
        ["m", "-f", "a.py", "My Note.md"],
        ["m", "-f", "a.py", "My Note.md", "Do these agree?"],
    ],
)
def test_a_mistyped_name_never_joins_the_prompt(args):
    with pytest.raises(InvalidRequest, match=r"there is no file '(Makefil|LICENSE|My Note.md)'"):
        parsed(*args)
