"""The commands as a whole: pinned, documented, completed, and used in a new or bad home."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from fireside.cli.app import root
from fireside.cli.help import reference
from fireside.runtime import VERSION
from tests.conftest import FIRESIDE, fireside
from tests.support.hub import Hub
from tests.support.models import install, real_model
from tests.support.scripted import scripted_model
from tests.support.terminal import Terminal

ROOT = Path(__file__).parents[2]


def spellings(command, path="fireside"):
    """Every command and every flag of each, hidden ones too."""
    yield path
    for parameter in command.params:
        if parameter.param_type_name == "option":
            yield from (f"{path} {flag}" for flag in parameter.opts + parameter.secondary_opts)
    if hasattr(command, "commands"):
        for name in command.list_commands(None):
            yield from spellings(command.commands[name], f"{path} {name}")


def test_commands_and_flags_are_pinned():
    """Users' scripts rely on each of these: add to the file, and never take from it."""
    pinned = set()
    for line in (ROOT / "tests/fixtures/commands.txt").read_text().splitlines():
        path, _, flags = line.partition(":")
        pinned |= {path, *(f"{path} {flag}" for flag in flags.split())}
    assert set(spellings(root())) == pinned


def test_the_command_reference_is_up_to_date():
    assert (ROOT / "docs/commands.md").read_text() == reference(root())


def test_version_and_help(home):
    assert fireside("--version").stdout == f"fireside {VERSION}\n"
    assert fireside().stdout == fireside("--help").stdout
    assert "\nExamples:\n  fireside chat smollm2\n" in fireside("chat", "-h").stdout


def test_a_mistyped_command_suggests_the_nearest(home):
    done = fireside("servr")
    assert done.returncode == 2 and "'serve'" in done.stderr


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("his", "history"),
        ("chat --think-", "--think-budget"),
        ("chat t/", "t/m"),
        ("rm ", "t/m"),
        ("chat smollm2 : 1", "135m"),
        ("chat smollm2 :", "135m"),
        ("chat smollm2:1", "smollm2:135m"),
        ("chat smollm2 : 135m --think-", "--think-budget"),
    ],
)
def test_the_shell_completes(home, tmp_path, typed, offered):
    """`typed` has the words as bash splits them."""
    install(scripted_model(tmp_path / "m.gguf", "Hi"), "t/m")
    asked = {
        "_FIRESIDE_COMPLETE": "complete_bash",
        "COMP_WORDS": "\n".join(["fireside", *typed.split(" ")]),
        "COMP_CWORD": str(len(typed.split(" "))),
    }
    assert fireside(env=os.environ | asked).stdout.split() == [offered]


def test_the_offer_asks_until_it_has_a_model_and_shows_the_pull(home, tmp_path):
    data = scripted_model(tmp_path / "m.gguf", "Hi").read_bytes()
    with Hub() as hub:
        hub.repos["t/m"] = {"m-F16.gguf": data}
        hub.stop_at, hub.drops = len(data) // 2, False
        with Terminal([FIRESIDE, "chat"], env={"HF_ENDPOINT": hub.url}) as terminal:
            terminal.expect("Pull which")
            assert "smollm2" in terminal.text
            terminal.type("9\rsmolm2\rt/m\r")
            terminal.expect("━")
            assert "the numbers go from 1" in terminal.text and "mean smollm2?" in terminal.text
            hub.release.set()
            assert terminal.say("hello").endswith("Hi")
            assert "━" not in terminal.text


@pytest.mark.parametrize("key", ["\x03", "\x04"])
def test_leaving_the_offer_is_an_interrupt(home, key):
    with Terminal([FIRESIDE, "chat"]) as terminal:
        terminal.expect("Pull which")
        terminal.type(key)
        assert (terminal.wait(), terminal.screen.cursor.x) == (130, 0)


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


def test_with_none_used_yet_the_newest_model_that_can_chat_answers(home, tmp_path):
    install(scripted_model(tmp_path / "m.gguf", "Hi"), "t/m")
    install(real_model("minilm"), "minilm")
    assert fireside("chat", "--no-stdin", "-p", "hello").stdout == "Hi\n"
