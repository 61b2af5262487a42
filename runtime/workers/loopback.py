"""Tell this process's own TCP connections from those of the machine's other users.

ggml's RPC speaks only plain TCP, and any local user can connect to a loopback port.
"""

import contextlib
import socket
from collections.abc import Callable
from pathlib import Path

LOOPBACK = "127.0.0.1"


def find_own_socket(matches: Callable[[socket.socket], object]) -> int | None:
    """Find the descriptor of a matching socket of this process, even if ggml opened it."""
    for entry in Path("/dev/fd").iterdir():
        with contextlib.suppress(OSError):
            borrowed = socket.socket(fileno=int(entry.name))
            try:
                if matches(borrowed):
                    return borrowed.fileno()
            finally:
                borrowed.detach()
    return None


def is_from_this_process(accepted: socket.socket) -> bool:
    ends = accepted.getpeername(), accepted.getsockname()
    return find_own_socket(lambda own: (own.getsockname(), own.getpeername()) == ends) is not None
