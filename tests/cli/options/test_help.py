"""`--help`, and the command reference that is made from it."""

from pathlib import Path

from fireside.cli.app import root
from fireside.cli.options.help import reference
from fireside.runtime import VERSION
from tests.conftest import fireside

ROOT = Path(__file__).parents[3]


def test_the_command_reference_is_up_to_date():
    assert (ROOT / "docs/commands.md").read_text() == reference(root())


def test_version_and_help(home):
    assert fireside("--version").stdout == f"fireside {VERSION}\n"
    assert fireside().stdout == fireside("--help").stdout
    assert "\nExamples:\n  fireside chat smollm2\n" in fireside("chat", "-h").stdout
