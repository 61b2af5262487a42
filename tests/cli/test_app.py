"""The commands as a whole: what they accept, and how they end in a bad home or on bad input."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from fireside.cli.root import build_command
from tests.conftest import FIRESIDE, fireside
from tests.support.models import install
from tests.support.scripted import scripted_model
from tests.support.terminal import Terminal

ROOT = Path(__file__).parents[2]


RELEASED = [
    line.split(":")
    for line in (ROOT / "tests/fixtures/commands-0.1.0.txt").read_text().splitlines()
    if not line.startswith("#")
]
VALUES = {"text": ["a b", "c"], "path": ["a.txt", "b.txt"], "int": [17, 18], "float": [0.5, 0.25]}


def parsed(words, *given):
    """The values that the command is called with, for this command line. Nothing is run."""
    top = command = build_command()
    for word in words[1:]:
        command = command.get_command(None, word)
    calls = []
    command.callback = lambda **values: calls.append(values)
    for parameter in command.params:
        # Such as --install-completion, which acts while it is parsed.
        if command is top:
            parameter.callback, parameter.expose_value = None, True
    top.main([*words[1:], *map(str, given)], "fireside", standalone_mode=False)
    [values] = calls
    return values


def examples(kind):
    """The words to give for a kind of value, and the value that they stand for."""
    if "|" in kind:
        return [([choice], choice) for choice in kind.split("|")]
    first, second = VALUES[kind.removesuffix("...")]
    return [([first, second], (first, second))] if kind.endswith("...") else [([first], first)]


@pytest.mark.parametrize(("name", "accepted"), RELEASED, ids=[name for name, _ in RELEASED])
def test_every_command_and_flag_of_the_last_release_still_parses(name, accepted):
    words, line = name.split(), []
    arguments = [each for each in accepted.split() if not each.startswith("-")]
    required = [VALUES["text"][0] for each in arguments if not each.startswith("[")]
    plain = parsed(words, *required)
    for argument in arguments:
        [(given, value)] = examples(argument.strip("[]").partition("=")[2])
        line += given
        assert value in parsed(words, *line).values(), argument

    def changes(*given):
        return dict(parsed(words, *required, *given).items() - plain.items())

    for option in [each for each in accepted.split() if each.startswith("-")]:
        spellings, _, kind = option.partition("=")
        spellings, _, opposite = spellings.partition("/")
        for given, value in examples(kind) if kind else [([], True)]:
            first, *others = [
                changes(*[word for each in given for word in (flag, each)] or [flag])
                for flag in spellings.split(",")
            ]
            assert list(first.values()) == [value] and others == [first] * len(others), option
        if opposite:
            assert changes(opposite) == dict.fromkeys(first, False), option


def test_a_mistyped_command_suggests_the_nearest(home):
    done = fireside("servr")
    assert done.returncode == 2 and "'serve'" in done.stderr


@pytest.mark.posix("needs a folder's mode")
def test_a_read_only_home_still_answers_and_says_what_it_cannot_do(home, tmp_path):
    # Root writes anywhere, until it gives that right up.
    plain_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if plain_user and not shutil.which("setpriv"):
        pytest.skip("needs setpriv")

    def run(*args):
        command = [*plain_user, FIRESIDE, *args]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    install(scripted_model(tmp_path / "m.gguf", "Hi"), "t/m")
    subprocess.run(["chmod", "-R", "a-w", home], check=True)
    try:
        assert run("chat", "t/m", "x" * 3000) == (0, "Hi\n")
        assert run("history") == (0, "there is no saved chat yet\n")
        for args in [("chat", "t/m", "hi", "--save"), ("rm", "t/m")]:
            status, said = run(*args)
            assert status == 1 and re.search(rf"error: .*{home}.*\nhint: .*writ", said), said
        status, said = run("doctor")
        assert status == 1 and f"{home} is read-only" in said
        with Terminal([*plain_user, FIRESIDE, "chat", "t/m"]) as terminal:
            assert "Hi\nwarning: this chat is not saved" in terminal.say("hello")
    finally:
        subprocess.run(["chmod", "-R", "u+w", home], check=True)
