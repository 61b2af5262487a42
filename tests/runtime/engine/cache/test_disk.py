"""Prompts cached on disk, on a fake back end."""

import shutil
import subprocess
import sys
from pathlib import Path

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
        rig = Rig(FakeBackend(kind=True), disk_tier=DiskTier("model", None))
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
    rig.cache.forget("deleted")
    rig = restarted(rig)
    assert list(disk.files()) == list(disk.files("kept")) != []


def test_the_first_format_still_opens(home):
    folder = disk.folder() / "model"
    folder.mkdir(parents=True)
    shutil.copy(Path(__file__).parents[3] / "fixtures" / "prompt-cache-1.kv", folder)
    rig = restarted()
    assert rig.cached[rig.ask([1, 2, 3] * 200)] == 599


WRITER = """
import pathlib, sys
from fireside.runtime.engine.cache import disk

def parts():
    yield b"the start of a prompt"
    print(flush=True)
    sys.stdin.read()

disk.write(pathlib.Path(sys.argv[1]), parts())
"""


def test_a_half_written_file_is_no_entry_and_goes_once_its_engine_is_dead(home):
    folder = disk.folder() / "another model"
    folder.mkdir(parents=True)
    command = [sys.executable, "-c", WRITER, folder / "prompt.kv"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        restarted()
        assert [path.name for path in folder.iterdir()] == ["prompt.part"]
        assert disk.usage() == (0, 0)
        writer.kill()
    restarted()
    assert list(folder.iterdir()) == []
