"""Completion in bash."""

import os

import pytest

from tests.conftest import fireside
from tests.support.models import install
from tests.support.scripted import scripted_model


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("his", "history"),
        ("chat --think-b", "--think-budget"),
        ("chat t/", "t/m"),
        ("rm ", "t/m"),
        ("chat smollm2 : 1", "135m"),
        ("chat smollm2 :", "135m"),
        ("chat smollm2:1", "smollm2:135m"),
        ("chat smollm2 : 135m --think-b", "--think-budget"),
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
