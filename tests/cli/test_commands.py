"""The commands and flags as a whole: pinned, documented, completed, and usable with no engine."""

import os
from pathlib import Path

import pytest

from fireside.cli.app import root
from fireside.cli.help import reference
from fireside.runtime import VERSION
from tests.conftest import fireside
from tests.support.models import install
from tests.support.scripted import scripted_model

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
    [("his", "history"), ("chat --think-", "--think-budget"), ("chat t/", "t/m")],
)
def test_the_shell_completes(home, tmp_path, typed, offered):
    install(scripted_model(tmp_path / "m.gguf", "Hi"), "t/m")
    asked = {
        "_FIRESIDE_COMPLETE": "complete_bash",
        "COMP_WORDS": f"fireside {typed}",
        "COMP_CWORD": str(len(typed.split())),
    }
    assert fireside(env=os.environ | asked).stdout.split() == [offered]


def test_without_the_engine_only_chat_fails_and_it_names_the_fix(home, tmp_path, monkeypatch):
    install(scripted_model(tmp_path / "m.gguf", "Hi"), "t/m")
    (tmp_path / "llama_cpp.py").write_text("raise ModuleNotFoundError(name='llama_cpp')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert fireside("--help").returncode == 0
    assert "t/m" in fireside("list").stdout
    done = fireside("chat", "t/m", input="hi")
    assert done.returncode == 1
    assert "fireside setup" in done.stderr and "Traceback" not in done.stderr
