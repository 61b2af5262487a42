"""Run a function in a child process, under limits on time and memory.

A small input can make a parser take gigabytes or hours, and native code can crash on it. The
parent enforces the limits, because rlimits differ by system and do not count wall time.
"""

import math
import os
import pickle
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any, NoReturn, TypeVar, cast, get_type_hints

from msgspec import Raw, Struct, msgpack

from fireside.runtime.core.child import python_command, take_pipes
from fireside.runtime.core.errors import Failure, FiresideError

# A child that holds more than this after a call is not kept for the next.
MAX_IDLE_BYTES = 200 * 10**6
POLL_INTERVAL_S = 0.02
LENGTH_PREFIX_BYTES = 8

T = TypeVar("T")


class Limits(Struct, frozen=True):
    """The limits on one call."""

    timeout_s: float = math.inf
    max_cpu_s: float = math.inf
    max_memory_bytes: float = math.inf


class LimitedProcess:
    """A child process that runs one call at a time. It starts at the first call."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._lock = threading.Lock()

    def run(self, limits: Limits, function: Callable[..., T], *args: object) -> T:
        """Call `function(*args)` in the child, and return its result or raise its FiresideError.

        The function must belong to a module, and msgspec must know its return type. Raises
        TimeoutError or MemoryError at a limit, and ChildProcessError for a crash or another error.
        """
        with self._lock, futures.ThreadPoolExecutor(1) as thread:
            if self._child is None or self._child.poll() is not None:
                self._child = _start()
            child = self._child
            try:
                reply = thread.submit(_exchange, child, (function, *args))
                self._enforce(limits, child, reply)
            except BaseException:
                _kill(child)
                raise
            _, memory_bytes = _usage(child)
            if not reply.result() or memory_bytes > MAX_IDLE_BYTES:
                _kill(child)
        if not reply.result():
            raise ChildProcessError
        # The reply is not a pickle, which would let a child that an input has subverted run code.
        failure, result = msgpack.decode(reply.result(), type=tuple[Failure | None, Raw])
        if failure:
            raise failure.error()
        return cast(T, msgpack.decode(result, type=get_type_hints(function)["return"]))

    def close(self) -> None:
        """Kill the child, and cancel any `run` on another thread."""
        self._closed = True
        with self._lock:
            if self._child:
                _kill(self._child)

    def _enforce(
        self, limits: Limits, child: subprocess.Popen[bytes], reply: futures.Future[bytes]
    ) -> None:
        """Wait for the reply, and raise if the child passes a limit first."""
        deadline = time.perf_counter() + limits.timeout_s
        start_cpu_s, _ = _usage(child)
        while futures.wait([reply], POLL_INTERVAL_S).not_done:
            if self._closed:
                raise futures.CancelledError
            cpu_s, memory_bytes = _usage(child)
            if time.perf_counter() > deadline or cpu_s - start_cpu_s > limits.max_cpu_s:
                raise TimeoutError
            if memory_bytes > limits.max_memory_bytes:
                raise MemoryError


def _start() -> subprocess.Popen[bytes]:
    command, environment = python_command(__name__)
    # stderr is dropped, because libraries quote their input in warnings.
    return subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )


def _kill(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    # Leaving the block closes the pipes, which raises if stdin holds unsent bytes.
    with suppress(OSError), child:
        pass
    child.wait()


def _exchange(child: subprocess.Popen[bytes], call: tuple[object, ...]) -> bytes:
    """Send a call and read its reply, which is empty if the child has exited."""
    assert child.stdin and child.stdout
    try:
        pickle.dump(call, child.stdin)
        child.stdin.flush()
        length = int.from_bytes(child.stdout.read(LENGTH_PREFIX_BYTES))
        reply = child.stdout.read(length)
    except OSError:
        return b""
    return reply if len(reply) == length else b""


def _usage(child: subprocess.Popen[bytes]) -> tuple[float, int]:
    """Measure the child's CPU seconds and resident bytes."""
    import psutil

    try:
        process = psutil.Process(child.pid)
        times = process.cpu_times()
        return times.user + times.system, process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0, 0


def _serve() -> NoReturn:
    """Answer calls, in the child, until the parent exits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    requests, replies = take_pipes()
    calls: SimpleQueue[tuple[Any, ...]] = SimpleQueue()
    threading.Thread(target=_receive, args=(requests, calls), daemon=True).start()
    try:
        while True:
            reply = _answer(*calls.get())
            replies.write(len(reply).to_bytes(LENGTH_PREFIX_BYTES))
            replies.write(reply)
            replies.flush()
    finally:
        # Python's own exit would wait for the thread's lock on the pipe, and then abort.
        os._exit(1)


def _receive(pipe: IO[bytes], calls: SimpleQueue[tuple[Any, ...]]) -> NoReturn:
    """Read calls even while one runs, so that the child exits as soon as its parent is killed."""
    try:
        while True:
            calls.put(pickle.load(pipe))
    finally:
        os._exit(0)


def _answer(function: Callable[..., object], *args: object) -> bytes:
    try:
        return msgpack.encode((None, function(*args)))
    except FiresideError as error:
        return msgpack.encode((Failure.of(error), None))
    except ImportError as error:
        missing = FiresideError(
            "a library cannot be imported", "install fireside again", private=str(error)
        )
        return msgpack.encode((Failure.of(missing), None))


if __name__ == "__main__":
    _serve()
