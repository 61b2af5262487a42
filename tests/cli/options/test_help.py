"""`--help` and `--version`."""

from fireside.runtime import VERSION
from tests.conftest import fireside


def test_version_and_help(home):
    assert fireside("--version").stdout == f"fireside {VERSION}\n"
    assert fireside().stdout == fireside("--help").stdout
    assert "\nExamples:\n  fireside chat smollm2\n" in fireside("chat", "-h").stdout
