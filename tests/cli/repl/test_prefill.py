"""The interactive chat prefills its next prompt before Enter, on the real engine."""

import re

import pytest

from fireside.cli import client
from fireside.runtime.engine.cache import disk
from fireside.runtime.ipc import discovery
from tests.conftest import FIRESIDE, fireside
from tests.support.models import install
from tests.support.scripted import scripted_model
from tests.support.servers import serving, wait_for
from tests.support.sources import real_template
from tests.support.terminal import Terminal

# A scripted model takes a token for each character of these.
LONG = "0123456789" * 100
# More than the end of a prompt has: a short question, and the template's text around it.
MAX_UNCACHED_TOKENS = 60


@pytest.fixture(autouse=True)
def models(home, tmp_path):
    script, qwen = ["<think>", "add", "</think>", "\n\n", "Seven"], real_template("Qwen-Qwen3-0.6B")
    install(scripted_model(tmp_path / "plain.gguf", ["Seven"]), "test/plain")
    install(scripted_model(tmp_path / "thinker.gguf", script, qwen), "test/thinker")


@pytest.fixture
def notes(tmp_path):
    (path := tmp_path / "notes.txt").write_text(LONG)
    return path


def chat(*arguments):
    return Terminal([FIRESIDE, "chat", "--stats", *arguments])


def num_prefills(server):
    """Count the prefills that have run to their end."""
    pattern = r'^fireside_requests_total{route="/fireside/prefill",status="200"} (\S+)$'
    return sum(map(float, re.findall(pattern, server.http.get("/metrics").text, re.MULTILINE)))


def ask(terminal, question="Why?"):
    """Return how many tokens the question's prompt has, and how many of them were not cached."""
    stats = re.search(r"prompt: ([\d,]+) tokens \(([\d,]+) cached\)", terminal.say(question))
    total, cached = (int(number.replace(",", "")) for number in stats.groups())
    return total, total - cached


def test_whatever_changes_the_next_prompt_is_prefilled_before_the_question(notes):
    with serving() as server, chat("test/plain", "-s", LONG[:500]) as terminal:
        expected = 0

        def wait_for_prefill():
            nonlocal expected
            expected += 1
            terminal.until(lambda: num_prefills(server) == expected)

        wait_for_prefill()
        for command, min_tokens in [
            (None, 500),
            (f"/file {notes}", 1500),
            (f"/system {LONG[1:200]}", 1200),
            ("/model test/thinker", 1200),
        ]:
            if command:
                terminal.say(command)
                wait_for_prefill()
            total, uncached = ask(terminal)
            wait_for_prefill()
            assert total > min_tokens and uncached < MAX_UNCACHED_TOKENS, command
        # The four questions alone count as replies, and as prompts that were read.
        assert server.metric("fireside_time_to_first_token_seconds_count") == 4
        assert "prefill" not in server.log


def test_a_chat_that_is_about_to_be_cut_is_prefilled_as_it_will_be_sent(notes):
    with serving() as server, chat("test/plain", "--ctx", 2400) as terminal:
        for number, line in enumerate([LONG[:600], LONG[:600], f"/file {notes}"], 1):
            terminal.until(lambda number=number: num_prefills(server) == number)
            terminal.say(line)
        terminal.until(lambda: num_prefills(server) == 4)
        assert "outgrown" not in terminal.text
        assert ask(terminal)[1] < MAX_UNCACHED_TOKENS
        assert "outgrown" in terminal.text


def test_a_seeded_chat_prefills_nothing_so_that_its_reply_does_not_depend_on_timing(notes):
    with serving() as server, chat("test/plain", "--seed", 1, "-f", notes) as terminal:
        terminal.until(lambda: num_prefills(server) == 1)
        total, uncached = ask(terminal)
        assert uncached == total


def test_an_unsent_file_stays_off_the_disk_and_a_stopped_server_is_not_started(notes):
    with chat("test/plain", "-f", notes) as terminal:
        terminal.ready()
        wait_for(lambda: client.ps()[0].activity.kv_used > len(LONG))
        fireside("stop")
        wait_for(lambda: not discovery.read_records())
        assert not disk.files()
        assert terminal.say("/think off").endswith("not a thinking model")
        assert terminal.say("/tools").endswith("or /model a preset")
        assert not discovery.read_records()
        assert ask(terminal)[1] > len(LONG)


def test_an_unloaded_model_is_not_loaded_and_the_api_has_no_such_route():
    with serving() as server, chat("test/plain") as terminal:
        terminal.until(lambda: num_prefills(server) == 1)
        fireside("stop", "test/plain")
        terminal.say("/tools")
        wait_for(lambda: "count-if-loaded 404" in server.log)
        assert client.ps() == []
        assert server.post("/fireside/prefill").status_code == 404
