"""Text that was kept off the disk, or deleted, is nowhere in the home after the commands ran."""

import json
import os
import time
from array import array

import pytest

from fireside.cli import client
from fireside.cli.history import chats, retention
from fireside.cli.models.names import effective_preset
from fireside.cli.turn.settings import ChatSettings, Flags
from fireside.runtime.engine.cache import disk
from tests.conftest import FIRESIDE, fireside
from tests.support.models import install
from tests.support.processes import write_program
from tests.support.scripted import scripted_model
from tests.support.servers import serving, wait_for
from tests.support.terminal import Terminal

PRESETS = """threads = 1
[presets.secret]
model = "t/plain"
save = false
[presets.uncached]
model = "t/plain"
disk_cache = 0
"""
# Each is long enough for the disk cache.
SECRET, OTHER = "Q" * 700, "Z" * 700
UP = "\x1b[A"


@pytest.fixture(autouse=True)
def model(home, tmp_path):
    install(scripted_model(tmp_path / "plain.gguf", ["Seven"], context=8192), "t/plain")
    (home / "config.toml").write_text(PRESETS)


def terminal(*arguments):
    return Terminal([FIRESIDE, "chat", *arguments])


def ask(*arguments):
    done = fireside("chat", *arguments, "--no-stdin")
    assert done.stdout == "Seven\n", done.stderr


def stored_in(text):
    """Stop the server, and name the home's entries that hold this run of one letter."""
    fireside("stop")
    # A scripted model's vocabulary has three special tokens, and then the bytes.
    forms = [text[:100].encode(), array("q", [3 + ord(text[0])] * 100).tobytes()]
    home = chats.path().parent
    files = [path for path in home.rglob("*") if path.is_file()]
    found = [path for path in files if any(form in path.read_bytes() for form in forms)]
    return {path.relative_to(home).parts[0] for path in found}


def test_a_preset_keeps_the_rest_of_its_chat_off_the_disk():
    with terminal("t/plain") as chat:
        chat.say("first")
        chat.say("/model secret")
        assert "not saved" in chat.bar
        chat.say(SECRET)
        assert "stays unsaved" in chat.say("/model t/plain")
        chat.say("more")
        chat.say("/rename " + SECRET[:100])
        # A system prompt would go along to the next chat.
        chat.say("/system " + SECRET)
        assert "so it is not saved" in chat.say("/clear")
        chat.say("more")
        chat.say("/system off")
        chat.say("/clear")
        chat.say(OTHER)
        assert "not saved" not in chat.bar
    assert stored_in(SECRET) == set()
    assert stored_in(OTHER) == {"history.db", "cache"}
    assert [each.turns for each in chats.summaries()] == [1, 1]


def test_a_new_chat_obeys_the_current_preset_and_a_resumed_chat_its_own():
    ask("t/plain", "--save", "first")
    with terminal("secret") as chat:
        chat.say("/clear")
        chat.say(SECRET)
        chat.type("/chats\r")
        chat.expect("Enter opens")
        chat.type("\r")
        chat.expect("this is chat")
        chat.say(OTHER)
    assert stored_in(SECRET) == set()
    assert stored_in(OTHER) == {"history.db", "cache"}


def test_a_chat_stays_out_of_the_disk_cache_after_a_preset_has_kept_it_out():
    with terminal("t/plain") as chat:
        for line in ["/model uncached", SECRET, "/model t/plain", "more"]:
            chat.say(line)
    ask("-c", "more")
    assert stored_in(SECRET) == {"history.db"}


@pytest.mark.parametrize("flag", ["--no-disk-cache", "--disk-cache=0"])
def test_a_chat_that_was_begun_without_the_disk_cache_goes_on_without(flag):
    ask("t/plain", "--save", flag, SECRET)
    ask("-c", "more")
    with terminal("--resume", chats.last().id) as chat:
        chat.say("more")
    assert len(chats.last().turn_starts()) == 3
    assert stored_in(SECRET) == {"history.db"}


def test_the_save_flag_beats_every_preset():
    with terminal("t/plain", "--save") as chat:
        chat.say("/model secret")
        chat.say("kept")
    assert chats.recent_questions(9) == ["kept"]


@pytest.mark.parametrize("everything", [False, True])
def test_a_chat_that_is_deleted_while_it_is_open_is_not_written_back(everything):
    with terminal("t/plain") as chat:
        chat.say(SECRET)
        wait_for(disk.files)
        fireside("history", "delete", "--all" if everything else chats.last().id)
        assert "was deleted, so it is no longer saved" in chat.say("more")
        assert "not saved" in chat.bar
        chat.say("/retry")
    assert stored_in(SECRET) == set()
    assert chats.summaries() == []


def test_a_deletion_just_before_a_request_is_applied_when_the_turn_is_saved():
    ask("t/plain", "--save", SECRET)
    chat = chats.last()
    fireside("history", "delete", chat.id)
    del chat.messages[-1]
    list(client.chat(ChatSettings("t/plain").request(chat)))
    wait_for(disk.files)
    retention.save(chat, print)
    assert stored_in(SECRET) == set()


def test_a_preset_with_an_adapter_keeps_its_limits():
    settings = ChatSettings.of("secret+x", Flags(), effective_preset("secret+x"))
    assert settings.retention(None) == retention.Retention(False, False)


def test_a_deleted_chat_leaves_the_input_history_of_an_open_terminal():
    ask("t/plain", "--save", "stays")
    ask("t/plain", "--save", "goes")
    with terminal("t/plain") as chat:
        chat.ready()
        fireside("history", "delete", chats.last().id)
        chat.say("/system")
        chat.type(UP * 2)
        chat.expect("> stays")


def test_an_undone_turn_is_removed_from_the_disk_and_from_other_terminals():
    with terminal("t/plain") as one:
        one.say(OTHER)
        one.say(SECRET)
        wait_for(disk.files)
        with terminal("-c") as other:
            other.ready()
            one.say("/undo")
            assert disk.files() == {}
            assert "took back a part of this chat" in other.say("more")
    assert stored_in(SECRET) == set()
    assert stored_in(OTHER) == {"history.db", "cache"}
    assert chats.recent_questions(9) == [OTHER, "more"]


def test_a_message_that_is_edited_is_removed_from_the_disk(monkeypatch, tmp_path):
    write_program(tmp_path / "editor", "import sys; open(sys.argv[1], 'w').write('harmless')")
    monkeypatch.setenv("EDITOR", str(tmp_path / "editor"))
    with terminal("t/plain") as chat:
        chat.say(SECRET)
        wait_for(disk.files)
        chat.say("/edit last")
    assert stored_in(SECRET) == set()
    assert chats.recent_questions(9) == ["harmless"]


def test_deleting_all_chats_empties_the_cache_of_every_server_for_good():
    ask("t/plain", SECRET)
    wait_for(disk.files)
    # With one slot, the second request evicts the first, which is when it would be written.
    with (
        serving("t/plain", "--parallel", 1) as first,
        serving("t/plain", "--parallel", 1) as second,
    ):
        for server in (first, second):
            server.say(OTHER)
        assert "emptied the prompt cache" in fireside("history", "delete", "--all").stderr
        for server in (first, second):
            server.say("Hi")
    assert stored_in(SECRET) == stored_in(OTHER) == set()


def test_an_old_entry_goes_when_any_server_runs_or_the_cache_is_shown():
    def add_expired_entry():
        (file := disk.folder() / "a removed model" / "old.kv").parent.mkdir(0o700, True, True)
        file.touch()
        os.utime(file, (0, time.time() - disk.MAX_AGE_S - 1))
        return file

    add_expired_entry()
    assert json.loads(fireside("cache", "--json").stdout)["entries"] == 0
    file = add_expired_entry()
    with serving():
        wait_for(lambda: not file.exists(), 10)


def test_a_system_prompt_that_a_flag_replaces_is_removed_from_the_cache():
    ask("t/plain", "--save", "-s", SECRET, "Hi")
    ask("-c", "-s", OTHER, "And?")
    assert not stored_in(SECRET)
