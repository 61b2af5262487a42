"""Prompts cached on disk, on a fake back end."""

import os
import subprocess
import sys
import time

import pytest

from fireside.runtime.core import hardware
from fireside.runtime.engine.cache import disk
from fireside.runtime.engine.cache.disk_tier import DiskTier
from tests.support.fake_backend import (
    FakeBackend,
    Rig,
    text,
)


def restarted(rig=None, key="model", limit=None):
    if rig:
        rig.cache.close()
    return Rig(FakeBackend(), disk_tier=DiskTier(key, limit))


def test_a_long_prompt_survives_a_restart_under_its_own_key(home):
    rig = restarted()
    rig.ask(text(0, 1000))
    rig.ask(text(1, 100))
    rig = restarted(rig)
    [file] = disk.files()
    assert file.stat().st_mode & 0o077 == file.parent.stat().st_mode & 0o077 == 0
    assert rig.cached[rig.ask(text(0, 1000), adapter="a")] == 0
    assert rig.cached[rig.ask(text(0, 1000))] == 999
    rig = restarted(rig, key="other")
    assert rig.cached[rig.ask(text(0, 1000))] == 0


def test_a_growing_chat_keeps_one_file(home):
    rig = restarted()
    for length in [600, 1200, 1800]:
        rig.ask(text(0, length))
        rig = restarted(rig)
    assert disk.usage()[0] == 1


def test_a_recurrent_model_learns_where_prompts_part_from_the_disk(home):
    cached = []
    for question in range(1, 4):
        rig = Rig(FakeBackend(kind="recurrent"), disk_tier=DiskTier("model", None))
        cached.append(rig.cached[rig.ask([1] * 1000 + [1 + question] * 600)])
        rig.cache.close()
    assert cached[1] < 500 and cached[2] == 1000


def test_no_state_is_copied_when_memory_is_short(home, monkeypatch):
    monkeypatch.setattr(hardware, "free_memory", lambda: 1000)
    rig = Rig(FakeBackend(slots=1), disk_tier=DiskTier("model", None))
    for seed in range(2):
        rig.ask(text(seed, 1000))
    rig.cache.close()
    assert (rig.cache.snapshots, disk.files()) == ([], {})


@pytest.mark.parametrize("place", [3, 26, 200, -5, "cut"])
def test_a_damaged_entry_is_a_miss(home, place):
    rig = restarted()
    expected = rig.text[rig.ask(text(0, 1000))]
    rig.cache.close()
    [file] = disk.files()
    data = bytearray(file.read_bytes())
    if place == "cut":
        del data[-100:]
    else:
        data[place] ^= 1
    file.write_bytes(data)
    rig = restarted()
    job = rig.ask(text(0, 1000))
    assert (rig.cached[job], rig.text[job]) == (0, expected)
    assert not file.exists()


def test_the_disk_cache_keeps_to_its_limit(home):
    rig = restarted(limit=40_000)
    for seed in range(6):
        rig.ask(text(seed, 1000))
        rig = restarted(rig, limit=40_000)
    assert 0 < disk.usage()[1] <= 40_000
    assert rig.cached[rig.ask(text(5, 1000))] == 999


def test_private_prompts_and_forgotten_chats_are_not_on_disk(home):
    rig = restarted()
    rig.ask(text(0, 1000), disk_cache=False)
    rig.ask(text(1, 1000), chat_id="kept")
    rig.ask(text(2, 1000), chat_id="deleted")
    rig = restarted(rig)
    rig.ask(text(2, 1600), chat_id="deleted")
    disk.clear(["deleted"])
    rig = restarted(rig)
    assert list(disk.files()) == list(disk.files("kept")) != []


@pytest.mark.parametrize("chat_ids", [None, ["chat"]])
@pytest.mark.parametrize("state", ["waiting", "running", "idle", "on disk"])
def test_an_engine_that_is_not_told_of_a_clearing_writes_nothing_back(home, chat_ids, state):
    rig = Rig(FakeBackend(slots=1), disk_tier=DiskTier("model", None))
    rig.submit(text(0, 1000), chat_id="chat")
    if state == "running":
        rig.step()
    elif state != "waiting":
        rig.drain()
    if state == "on disk":
        rig.cache.close()
    disk.clear(chat_ids)
    rig.drain()
    rig.cache.close()
    # This one evicts it.
    rig.ask(text(1, 20))
    rig.cache.close()
    assert list(disk.folder().glob("*/*")) == []
    rig.ask(text(0, 1000), chat_id="chat")
    rig.cache.close()
    assert len(disk.files("chat")) == 1


def test_a_clearing_removes_an_entry_that_is_being_written(home):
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


def test_an_entry_that_is_unused_for_a_week_goes_whatever_its_model(home):
    def age(days):
        for path, stat in disk.files().items():
            os.utime(path, (0, stat.st_mtime - days * 24 * 3600))

    for seed, key in enumerate(["used", "never loaded again"]):
        rig = restarted(key=key)
        rig.ask(text(seed, 1000))
        rig.cache.close()
    age(6)
    rig = restarted(key="used")
    assert disk.usage()[0] == 2
    assert rig.cached[rig.ask(text(0, 1000))] == 999
    age(2)
    restarted(rig, key="a third")
    assert [path.parent.name for path in disk.files()] == ["used"]


def test_a_prefix_that_lay_in_memory_for_a_week_is_not_written(home):
    rig = restarted()
    rig.ask(text(0, 1000), requested_at=time.time() - disk.MAX_AGE_SECONDS)
    rig.cache.close()
    assert disk.files() == {}


def test_a_file_of_the_first_format_names_no_caller_and_is_removed(home):
    folder = disk.folder() / "model"
    folder.mkdir(parents=True)
    (folder / "old.kv").write_bytes(b"fireside prompt cache 1\n" + bytes(100))
    restarted()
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


def test_a_half_written_file_is_no_entry_and_goes_once_its_engine_is_dead(home):
    folder = disk.folder() / "another model"
    folder.mkdir(parents=True)
    command = [sys.executable, "-c", WRITER, folder / "prompt.kv"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        restarted()
        assert [path.suffix for path in folder.iterdir()] == [".part"]
        assert disk.usage() == (0, 0)
        writer.kill()
    restarted()
    assert list(folder.iterdir()) == []
