"""Running a function in a child process, under limits on time and memory."""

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
from fireside.runtime.core.limited_process import LimitedProcess, Limits
from tests.support.processes import SIGNALLABLE, interrupt, kill

NO_LIMITS = Limits()


class Words(Struct):
    words: list[str]
    pid: int


def split(text) -> Words:
    print("what a library prints is no part of the reply")
    return Words(text.split(), os.getpid())


def refuse() -> None:
    raise InvalidRequest("it is locked", "unlock it", private="a.pdf")


def crash(*_) -> None:
    os.kill(os.getpid(), signal.SIGTERM)


def raise_key_error() -> None:
    raise KeyError


def allocate(*_) -> None:
    data = b"x" * 300 * 10**6
    time.sleep(len(data))


def spin(*_) -> None:
    while True:
        pass


def sleep(seconds) -> None:
    time.sleep(seconds)


def wait(pid_file) -> None:
    Path(f"{pid_file}.new").write_text(str(os.getpid()))
    Path(f"{pid_file}.new").rename(pid_file)
    time.sleep(600)


def waiting_child(path):
    while not path.exists():
        time.sleep(0.01)
    return psutil.Process(int(path.read_text()))


@pytest.fixture
def process(monkeypatch):
    """A process whose child can import this module."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    with closing(LimitedProcess()) as process:
        yield process


def test_one_child_runs_call_after_call_and_relays_our_errors(process):
    first = process.run(NO_LIMITS, split, "a b")
    with pytest.raises(InvalidRequest) as caught:
        process.run(NO_LIMITS, refuse)
    error = caught.value
    assert (error.cause, error.private, error.hint) == ("it is locked", "a.pdf", "unlock it")
    assert first.words == ["a", "b"] and first.pid != os.getpid()
    assert process.run(NO_LIMITS, split, "c" * 10**6) == Words(["c" * 10**6], first.pid)


@pytest.mark.parametrize(
    ("limits", "call", "error"),
    [
        (NO_LIMITS, [crash], ChildProcessError),
        (NO_LIMITS, [raise_key_error], ChildProcessError),
        (Limits(max_memory_bytes=200 * 10**6), [allocate], MemoryError),
        (Limits(max_cpu_s=0.1), [spin], TimeoutError),
        (Limits(timeout_s=0), [sleep, 600], TimeoutError),
    ],
)
def test_a_failed_call_ends_the_child_and_the_next_gets_a_new_one(process, limits, call, error):
    pid = process.run(NO_LIMITS, split, "").pid
    with pytest.raises(error):
        process.run(limits, *call)
    assert not psutil.pid_exists(pid)
    assert process.run(NO_LIMITS, split, "a").words == ["a"]


def test_the_cpu_limit_counts_neither_waiting_nor_earlier_calls(process):
    pid = process.run(NO_LIMITS, split, "").pid
    process.run(Limits(max_cpu_s=0.05), sleep, 0.3)
    assert process.run(NO_LIMITS, split, "").pid == pid


def test_close_cancels_a_running_call(process, tmp_path):
    with futures.ThreadPoolExecutor() as thread:
        running = thread.submit(process.run, NO_LIMITS, wait, str(tmp_path / "pid"))
        child = waiting_child(tmp_path / "pid")
        process.close()
    assert not child.is_running() and isinstance(running.exception(), futures.CancelledError)


@pytest.mark.parametrize("end", [interrupt, kill])
def test_the_child_ends_with_its_parent(process, tmp_path, end):
    script = f"from {__name__} import *; LimitedProcess().run(NO_LIMITS, wait, sys.argv[1])"
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path / "pid"], **SIGNALLABLE
    ) as parent:
        child = waiting_child(tmp_path / "pid")
        end(parent)
    # An orphan stays a zombie where nothing reaps it. One that lives on times the test out.
    with suppress(psutil.NoSuchProcess):
        while child.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
    assert parent.returncode
