"""Reading in a child process, under a cap on time and memory."""

import os
import signal
import subprocess
import sys
import time
from concurrent import futures
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
from msgspec import Struct

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.documents import capped


class Reading(Struct):
    words: list[str]
    pid: int


def words(data, name, separator) -> Reading:
    print("what a library prints is no part of the reply")
    return Reading(data.decode().split(separator), os.getpid())


def refuse(data, name) -> None:
    raise InvalidRequest(f"{name} is locked", "unlock it")


def crash(data, name) -> None:
    os.kill(os.getpid(), signal.SIGTERM)


def stumble(data, name) -> None:
    raise KeyError(data)


def grow(data, name) -> None:
    hoard = b"x" * 300 * 10**6
    time.sleep(len(hoard))


def wait(data, name) -> None:
    Path(f"{name}.new").write_text(str(os.getpid()))
    Path(f"{name}.new").rename(name)
    time.sleep(600)


def waiting_child(path):
    while not path.exists():
        time.sleep(0.01)
    return psutil.Process(int(path.read_text()))


@pytest.fixture
def process(monkeypatch):
    """One whose child can import this module."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    with closing(capped.CappedProcess()) as process:
        yield process


def test_one_child_reads_file_after_file_and_a_refusal_keeps_its_words(process):
    first = process.run(words, b"a,b", "f", ",")
    with pytest.raises(InvalidRequest, match="f is locked; unlock it"):
        process.run(refuse, b"", "f")
    assert first.words == ["a", "b"] and first.pid != os.getpid()
    assert process.run(words, b"c" * 10**6, "g", ",") == Reading(["c" * 10**6], first.pid)


@pytest.mark.parametrize(
    ("function", "message"),
    [(crash, "f is damaged"), (stumble, "f is damaged"), (grow, "more than 200 MB of memory")],
)
def test_a_file_that_ends_the_child_is_refused_and_the_next_is_read(
    process, monkeypatch, function, message
):
    monkeypatch.setattr(capped, "BASE_BYTES", 200 * 10**6)
    with pytest.raises(InvalidRequest, match=message):
        process.run(function, b"", "f")
    assert process.run(words, b"a", "g", ",").words == ["a"]


def test_time_spent_waiting_counts(process, monkeypatch, tmp_path):
    child = process.run(words, b"", "f", ",").pid
    monkeypatch.setattr(capped, "BASE_SECONDS", 0)
    with pytest.raises(InvalidRequest, match="takes more than 0 s"):
        process.run(wait, b"", str(tmp_path / "pid"))
    assert not psutil.pid_exists(child)


def test_closing_ends_a_child_at_work(process, tmp_path):
    with futures.ThreadPoolExecutor() as thread:
        reading = thread.submit(process.run, wait, b"", str(tmp_path / "pid"))
        child = waiting_child(tmp_path / "pid")
        process.close()
    assert not child.is_running() and isinstance(reading.exception(), futures.CancelledError)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_child_ends_with_its_parent(process, tmp_path, ending):
    script = f"from {__name__} import *; capped.capped(wait, b'', sys.argv[1])"
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / "pid"]) as parent:
        child = waiting_child(tmp_path / "pid")
        parent.send_signal(ending)
    # An orphan stays a zombie where nothing reaps it. One that lives on times the test out.
    with suppress(psutil.NoSuchProcess):
        while child.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
    assert parent.returncode == -ending
