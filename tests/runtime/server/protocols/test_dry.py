"""DRY's settings reach the engine from every route, a preset and a flag."""

import pytest

from fireside.runtime.core.paths import config_file
from tests.conftest import FIRESIDE, fireside
from tests.runtime.server.conftest import HI, store
from tests.support.scripted import EOS
from tests.support.terminal import Terminal

DRY = {"temperature": 0, "dry_multiplier": 10, "dry_base": 2}
# The penalty passes the loop's lead of 50 once five tokens repeat.
BROKEN = "la" * 6 + "Done"


@pytest.fixture(scope="module")
def looper(shared_home):
    script = {"": ["la", "la"], "Done": [EOS]}
    return store(shared_home, "test/looper", script, second={"la": "Done"})


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": HI, "max_tokens": 20, **DRY}),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 20, **DRY}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 20, **DRY}),
        ("/v1/messages", {"messages": HI, "max_tokens": 20, **DRY}),
        ("/api/chat", {"messages": HI, "options": {"num_predict": 20, **DRY}}),
        ("/api/generate", {"prompt": "Hi", "options": {"num_predict": 20, **DRY}}),
    ],
)
def test_every_route_breaks_a_loop(server, looper, path, body):
    assert f'"{BROKEN}"' in server.post(path, model=looper, stream=False, **body).text


@pytest.mark.parametrize(
    ("settings", "reply"),
    [
        ({"dry_multiplier": 0}, "la" * 20),
        ({"dry_allowed_length": 4}, "lala" + BROKEN),
        ({"dry_penalty_last_n": 5}, "la" * 20),
        ({"dry_penalty_last_n": -1}, BROKEN),
        ({"dry_sequence_breakers": ["l"]}, "la" * 20),
        ({"dry_sequence_breakers": []}, BROKEN),
        ({"dry_base": 0, "dry_multiplier": 30}, "la" * 4 + "Done"),
    ],
)
def test_each_dry_setting_changes_the_reply(server, looper, settings, reply):
    assert server.say(model=looper, max_tokens=20, **DRY | settings) == reply


def test_a_wrong_value_is_named(server):
    response = server.chat(dry_sequence_breakers="\n")
    assert (response.status_code, "dry_sequence_breakers" in response.text) == (400, True)


def test_a_flag_and_the_config_combine(server, looper):
    config = config_file()
    before = config.read_text() if config.exists() else ""
    config.write_text(f'dry_base = 2\ndry_sequence_breakers = [":"]\n{before}')
    try:
        flags = ["-t", 0, "-n", 20, "--dry-multiplier", 10, "--no-stdin"]
        assert fireside("chat", looper, "Hi", *flags).stdout == BROKEN + "\n"
    finally:
        config.write_text(before)


def test_the_interactive_chat_sets_dry_options(server, looper):
    with Terminal([FIRESIDE, "chat", looper, "-t", "0", "-n", "20"]) as terminal:
        assert "dry_base = 1.75 (default)" in terminal.say("/set dry_base")
        terminal.say("/set dry_multiplier 10")
        assert "Done" in terminal.say("Hi")
        assert "takes a list" in terminal.say("/set dry_sequence_breakers l")
        assert '= ["l"]' in terminal.say('/set dry_sequence_breakers ["l"]')
        assert "Done" not in terminal.say("Hi")
