"""Which model a chat uses when the command line names none."""

import os
import sys

import pytest

from fireside.cli.models.choose import is_available
from fireside.runtime.core import system
from tests.conftest import FIRESIDE, fireside
from tests.support.hub import Hub
from tests.support.models import install, real_model
from tests.support.scripted import scripted_model
from tests.support.terminal import Terminal


def test_a_first_chat_asks_until_it_gets_a_model_and_shows_the_pull(home, tmp_path):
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


# On Windows only a real key's Ctrl-C ends the read of a line.
@pytest.mark.parametrize("key", ["\x1a\r"] if system.IS_WINDOWS else ["\x03", "\x04"])
def test_ctrl_c_or_eof_at_the_question_exits_with_130(home, key):
    with Terminal([FIRESIDE, "chat"]) as terminal:
        terminal.expect("Pull which")
        terminal.type(key)
        assert (terminal.wait(), terminal.screen.cursor.x) == (130, 0)


# Marks a Ctrl-C as pending but interrupts no system call, like one that arrives just before a read.
CHAT_WITH_PENDING_INTERRUPT = """
import _thread, os, threading
from fireside.cli.app import main
def interrupt():
    open(os.environ["TRIGGER"]).close()
    _thread.interrupt_main()
threading.Thread(target=interrupt, daemon=True).start()
main()
"""


@pytest.mark.posix("needs a named pipe, and Windows reads a line in one call")
def test_ctrl_c_just_before_the_question_is_read_does_not_wait_for_enter(home, tmp_path):
    os.mkfifo(trigger := tmp_path / "trigger")
    command = [sys.executable, "-c", CHAT_WITH_PENDING_INTERRUPT, "chat"]
    with Terminal(command, env={"TRIGGER": str(trigger)}) as terminal:
        terminal.expect("Pull which")
        trigger.write_text("")
        assert terminal.process.wait(60) == 130


def test_a_file_counts_as_a_model_only_if_it_is_a_gguf_file(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scripted_model(tmp_path / "blob", "Hi")
    (tmp_path / "notes.txt").write_text("words")
    assert is_available("./blob") and is_available(f"{tmp_path}/blob+sql")
    assert not any(map(is_available, ["./notes.txt", f"{tmp_path}/notes.txt", "absent.gguf"]))


def test_with_none_used_yet_the_newest_model_that_can_chat_answers(home, tmp_path):
    install(scripted_model(tmp_path / "m.gguf", "Hi"), "t/m")
    install(real_model("minilm"), "minilm")
    assert fireside("chat", "--no-stdin", "-p", "hello").stdout == "Hi\n"


def test_a_preset_with_a_prompt_leaves_only_its_model_as_the_last_used(home, tmp_path):
    install(scripted_model(tmp_path / "m.gguf", "Hi"), "t/m")
    with (home / "config.toml").open("a") as config:
        config.write('[presets.job]\nmodel = "t/m"\nprompt = "Sum up"\njson = true\n')
    assert fireside("chat", "job", input="text").stdout.startswith("{")
    assert fireside("chat", "--no-stdin", "-p", "hello").stdout == "Hi\n"
