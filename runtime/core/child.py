"""Start one of fireside's modules as a child process, and talk to its parent from there."""

import os
from typing import BinaryIO

from fireside.runtime.core import system


def python_command(module: str, **variables: str) -> tuple[list[str], dict[str, str]]:
    """Return the arguments and the environment that run a module in this process's Python."""
    # -P keeps the working folder's files from standing in for modules.
    return [system.PYTHON, "-P", "-m", module], os.environ | system.PYTHON_VARIABLES | variables


def take_pipes() -> tuple[BinaryIO, BinaryIO]:
    """Move the parent's pipes off stdin and stdout, out of the way of native libraries.

    They print to stdout. On Windows they also examine stdin as they load, which waits for any read
    of it that another thread has begun.
    """
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    redirect_to_null(0)
    os.dup2(2, 1)
    return pipes


def redirect_to_null(*descriptors: int) -> None:
    with open(os.devnull, "r+b") as null:  # noqa: PTH123
        for descriptor in descriptors:
            os.dup2(null.fileno(), descriptor)
