"""Prompts cached on disk, on a fake backend."""

import os
import subprocess
import sys
import time

import pytest

from fireside.runtime.core import hardware, system
from fireside.runtime.engine.cache import disk
from fireside.runtime.engine.cache.disk_tier import DiskTier
from tests.support.fake_backend import FakeBackend, Rig, random_tokens


def restart(rig=None, key="model", max_bytes=None):
    if rig:
        rig.cache.close()
    return Rig(FakeBackend(), disk_tier=DiskTier(key, max_bytes))


def test_a_long_prompt_survives_a_restart_under_its_own_key(home):
    rig = restart()
    rig.ask(random_tokens(0, 1000))
    rig.ask(random_tokens(1, 100))
    rig = restart(rig)
    [file] = disk.files()
    assert system.is_private(file)
    assert system.IS_WINDOWS or system.is_private(file.parent)
    assert rig.cached[rig.ask(random_tokens(0, 1000), adapter="a")] == 0
    assert rig.cached[rig.ask(random_tokens(0, 1000))] == 999
    rig = restart(rig, key="other")
    assert rig.cached[rig.ask(random_tokens(0, 1000))] == 0


def test_a_growing_chat_keeps_one_file(home):
    rig = restart()
    for length in [600, 1200, 1800]:
        rig.ask(random_tokens(0, length))
        rig = restart(rig)
    assert disk.usage()[0] == 1


def test_a_recurrent_model_checkpoints_where_a_prompt_diverges_from_a_disk_entry(home):
    cached = []
    for question in range(1, 4):
        rig = Rig(FakeBackend(kind="recurrent"), disk_tier=DiskTier("model", None))
        cached.append(rig.cached[rig.ask([1] * 1000 + [1 + question] * 600)])
        rig.cache.close()
    assert cached[1] < 500 and cached[2] == 1000


def test_no_state_is_copied_when_memory_is_short(home, monkeypatch):
    monkeypatch.setattr(hardware, "free_memory", lambda: 1000)
    rig = Rig(FakeBackend(num_slots=1), disk_tier=DiskTier("model", None))
    for seed in range(2):
        rig.ask(random_tokens(seed, 1000))
    rig.cache.close()
    assert (rig.cache.snapshots, disk.files()) == ([], {})


@pytest.mark.parametrize("damage", [3, 26, 200, -5, "cut"])
def test_a_damaged_entry_is_a_miss(home, damage):
    rig = restart()
    expected = rig.text[rig.ask(random_tokens(0, 1000))]
    rig.cache.close()
    [file] = disk.files()
    data = bytearray(file.read_bytes())
    if damage == "cut":
        del data[-100:]
    else:
        data[damage] ^= 1
    file.write_bytes(data)
    rig = restart()
    job = rig.ask(random_tokens(0, 1000))
    assert (rig.cached[job], rig.text[job]) == (0, expected)
    assert not file.exists()


def test_the_disk_cache_stays_within_its_limit(home):
    rig = restart(max_bytes=40_000)
    for seed in range(6):
        rig.ask(random_tokens(seed, 1000))
        rig = restart(rig, max_bytes=40_000)
    assert 0 < disk.usage()[1] <= 40_000
    assert rig.cached[rig.ask(random_tokens(5, 1000))] == 999


def test_memory_only_prompts_and_cleared_chats_are_not_on_disk(home):
    rig = restart()
    rig.ask(random_tokens(0, 1000), disk_cache=False)
    rig.ask(random_tokens(1, 1000), chat_id="kept")
    rig.ask(random_tokens(2, 1000), chat_id="deleted")
    rig = restart(rig)
    rig.ask(random_tokens(2, 1600), chat_id="deleted")
    disk.clear(["deleted"])
    rig = restart(rig)
    assert list(disk.files()) == list(disk.files("kept")) != []


@pytest.mark.parametrize("chat_ids", [None, ["chat"]])
@pytest.mark.parametrize("state", ["waiting", "running", "idle", "on disk"])
def test_an_engine_does_not_write_back_a_prompt_that_another_process_cleared(home, chat_ids, state):
    rig = Rig(FakeBackend(num_slots=1), disk_tier=DiskTier("model", None))
    rig.submit(random_tokens(0, 1000), chat_id="chat")
    if state == "running":
        rig.step()
    elif state != "waiting":
        rig.drain()
    if state == "on disk":
        rig.cache.close()
    disk.clear(chat_ids)
    rig.drain()
    rig.cache.close()
    # This request evicts the cleared prompt.
    rig.ask(random_tokens(1, 20))
    rig.cache.close()
    assert list(disk.folder().glob("*/*")) == []
    rig.ask(random_tokens(0, 1000), chat_id="chat")
    rig.cache.close()
    assert len(disk.files("chat")) == 1


def test_clear_removes_an_entry_that_is_being_written(home):
    def parts():
        yield b"the start of a prompt"
        disk.clear(["chat"])
        yield b"and its end"

    folder = disk.folder() / "model"
    folder.mkdir(parents=True)
    disk.write(folder / disk.new_name("chat"), parts(), time.time())
    assert list(folder.iterdir()) == []


def test_clearing_another_chat_and_expiring_spare_an_entry_that_is_being_written(home):
    def parts():
        yield b"the start of a prompt "
        disk.clear(["another chat"])
        disk.remove_expired()
        yield b"and its end"

    path, requested_at = disk.folder() / "model" / disk.new_name("chat"), time.time() - 100
    path.parent.mkdir(parents=True)
    disk.write(path, parts(), requested_at)
    assert path.read_bytes() == b"the start of a prompt and its end"
    assert path.stat().st_mtime == pytest.approx(requested_at, abs=1)


def test_entries_of_any_model_expire_after_a_week_unused(home):
    def age(days):
        for path, stat in disk.files().items():
            os.utime(path, (0, stat.st_mtime - days * 24 * 3600))

    for seed, key in enumerate(["used", "never loaded again"]):
        rig = restart(key=key)
        rig.ask(random_tokens(seed, 1000))
        rig.cache.close()
    age(6)
    rig = restart(key="used")
    assert disk.usage()[0] == 2
    assert rig.cached[rig.ask(random_tokens(0, 1000))] == 999
    age(2)
    restart(rig, key="a third")
    assert [path.parent.name for path in disk.files()] == ["used"]


def test_a_prefix_requested_over_a_week_ago_is_not_written(home):
    rig = restart()
    rig.ask(random_tokens(0, 1000), requested_at=time.time() - disk.MAX_AGE_S)
    rig.cache.close()
    assert disk.files() == {}


def test_a_file_of_another_format_version_is_removed(home):
    folder = disk.folder() / "model"
    folder.mkdir(parents=True)
    (folder / "old.kv").write_bytes(b"fireside prompt cache 1\n" + bytes(100))
    restart()
    assert disk.files() == {}


WRITER = """
import pathlib, sys, time
from fireside.runtime.engine.cache import disk

def parts():
    yield b"the start of a prompt"
    print(flush=True)
    sys.stdin.read()

disk.write(pathlib.Path(sys.argv[1]), parts(), time.time())
"""


def test_a_partial_file_is_ignored_and_is_removed_once_its_writer_is_dead(home):
    folder = disk.folder() / "another model"
    folder.mkdir(parents=True)
    command = [sys.executable, "-c", WRITER, folder / "prompt.kv"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        restart()
        assert [path.suffix for path in folder.iterdir()] == [".part"]
        assert disk.usage() == (0, 0)
        writer.kill()
    restart()
    assert list(folder.iterdir()) == []
