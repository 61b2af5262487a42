"""Run a function that reads a file in a child process, under a cap on time and memory.

A small file can make a parser take gigabytes or hours, and native code can crash on it. The
parent watches the child, because resource limits differ by system and do not count wall time.
"""

import atexit
import functools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any, NoReturn, TypeVar, cast, get_type_hints

from msgspec import Raw, msgpack

from fireside.runtime.core.errors import Failure, FiresideError, InvalidRequest
from fireside.runtime.core.units import size

# A large file may take more than a small one, up to a limit.
BASE_SECONDS, SECONDS_PER_MB, MAX_SECONDS = 30, 10, 300
BASE_BYTES, BYTES_PER_BYTE, MAX_BYTES = 10**9, 20, 4 * 10**9
# A child that holds more than this after a file is not kept for the next.
MAX_IDLE_BYTES = 200 * 10**6
POLL_SECONDS = 0.02
LENGTH_BYTES = 8

T = TypeVar("T")


def capped(function: Callable[..., T], data: bytes, name: str, *args: object) -> T:
    """`function(data, name, *args)`, in a child that is kept for this process's next file."""
    return _shared_process().run(function, data, name, *args)


class CappedProcess:
    """A child process that reads one file at a time. It starts with the first."""

    def __init__(self, max_seconds: int = MAX_SECONDS) -> None:
        self._max_seconds = max_seconds
        self._child: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._running = threading.Lock()

    def run(self, function: Callable[..., T], data: bytes, name: str, *args: object) -> T:
        """`function(data, name, *args)`, or the error that it raises.

        The function must belong to a module, and msgspec must know its return type. Anything but
        one of our own errors is blamed on the file.
        """
        with self._running, futures.ThreadPoolExecutor(1) as thread:
            if self._child is None or self._child.poll() is not None:
                self._child = _start()
            child = self._child
            try:
                reply = thread.submit(_exchange, child, (function, data, name, *args))
                self._watch(child, reply, len(data), name)
            except BaseException:
                _end(child)
                raise
            if not reply.result() or _resident_bytes(child) > MAX_IDLE_BYTES:
                _end(child)
        if not reply.result():
            raise damaged(name)
        failure, result = msgpack.decode(reply.result(), type=tuple[Failure | None, Raw])
        if failure:
            raise failure.error()
        return cast(T, msgpack.decode(result, type=get_type_hints(function)["return"]))

    def close(self) -> None:
        """End the child, and with it a `run` on another thread."""
        self._closed = True
        with self._running:
            if self._child:
                _end(self._child)

    def _watch(
        self, child: subprocess.Popen[bytes], reply: futures.Future[bytes], length: int, name: str
    ) -> None:
        """Wait for the reply, for as long as the child keeps within the caps."""
        max_seconds = min(BASE_SECONDS + SECONDS_PER_MB * length // 10**6, self._max_seconds)
        max_bytes = min(BASE_BYTES + BYTES_PER_BYTE * length, MAX_BYTES)
        deadline = time.monotonic() + max_seconds
        hint = "split it, or export the part that matters"
        while futures.wait([reply], POLL_SECONDS).not_done:
            if self._closed:
                raise futures.CancelledError
            if time.monotonic() > deadline:
                raise InvalidRequest(f"{name} takes more than {max_seconds} s to read", hint)
            if _resident_bytes(child) > max_bytes:
                raise InvalidRequest(
                    f"{name} takes more than {size(max_bytes)} of memory to read", hint
                )


def damaged(name: str) -> InvalidRequest:
    return InvalidRequest(f"{name} is damaged", "download or export it again, whole")


@functools.cache
def _shared_process() -> CappedProcess:
    process = CappedProcess()
    atexit.register(process.close)
    return process


def _start() -> subprocess.Popen[bytes]:
    # Parsers quote the file in their warnings, which therefore go nowhere.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )


def _end(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    # Leaving the block closes the pipes, one of which may hold unsent bytes, and waits.
    with suppress(OSError), child:
        pass
    child.wait()


def _exchange(child: subprocess.Popen[bytes], call: tuple[object, ...]) -> bytes:
    """The child's reply to a call, which is empty if the child has ended."""
    assert child.stdin and child.stdout
    try:
        pickle.dump(call, child.stdin)
        child.stdin.flush()
        length = int.from_bytes(child.stdout.read(LENGTH_BYTES))
        reply = child.stdout.read(length)
    except OSError:
        return b""
    return reply if len(reply) == length else b""


def _resident_bytes(child: subprocess.Popen[bytes]) -> int:
    import psutil

    try:
        return psutil.Process(child.pid).memory_info().rss
    except psutil.NoSuchProcess:
        return 0


def _serve() -> NoReturn:
    """The child: answer calls until the parent goes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    calls: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
    threading.Thread(target=_receive, args=(sys.stdin.buffer, calls), daemon=True).start()
    try:
        while True:
            reply = _answer(*calls.get())
            replies.write(len(reply).to_bytes(LENGTH_BYTES))
            replies.write(reply)
            replies.flush()
    finally:
        # Python's own exit would wait for the thread's lock on stdin, and then abort.
        os._exit(1)


def _receive(pipe: IO[bytes], calls: SimpleQueue[tuple[Any, ...]]) -> NoReturn:
    """Listen even during a call, so that a parent that is killed leaves no child at work."""
    try:
        while True:
            calls.put(pickle.load(pipe))
    finally:
        os._exit(0)


def _answer(function: Callable[..., object], data: bytes, name: str, *args: object) -> bytes:
    try:
        return msgpack.encode((None, function(data, name, *args)))
    except FiresideError as error:
        return msgpack.encode((Failure.of(error), None))
    except ImportError as error:
        missing = FiresideError(f"cannot read {name}: {error}", "install fireside again")
        return msgpack.encode((Failure.of(missing), None))


if __name__ == "__main__":
    _serve()
