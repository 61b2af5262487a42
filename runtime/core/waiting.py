"""Waits that Ctrl-C can end.

On Windows it interrupts no wait on a lock or a socket. On any system, one that arrives just before
a blocking call is handled only after that call.
"""

import math
import time
from typing import TYPE_CHECKING, TypeVar

from fireside.runtime.core import system

if TYPE_CHECKING:
    from concurrent.futures import Future
    from queue import Queue

# The longest that the main thread blocks before it handles a pending Ctrl-C.
INTERRUPT_INTERVAL_S = 0.1

T = TypeVar("T")


def result(future: "Future[T]", timeout_s: float = math.inf) -> T:
    """Return the future's result, or raise its error or TimeoutError."""
    from concurrent.futures import wait

    deadline = time.perf_counter() + timeout_s
    while not future.done() and time.perf_counter() < deadline:
        wait([future], INTERRUPT_INTERVAL_S)
    return future.result(0)


def get(queue: "Queue[T]") -> T:
    from queue import Empty

    while True:
        try:
            return queue.get(timeout=INTERRUPT_INTERVAL_S)
        except Empty:
            pass


def read_line() -> str:
    """Return the next line that is typed at the terminal, or raise EOFError."""
    while not system.wait_for_stdin(INTERRUPT_INTERVAL_S):
        pass
    return input()
