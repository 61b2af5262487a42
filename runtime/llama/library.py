"""The native library's start-up, its log, and the ggml calls that the bindings leave out."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from typing import Any

import llama_cpp
import numpy as np

ENGINE_VERSION: str = llama_cpp.__version__
ERROR, CONTINUATION = 4, 5

_captures: list[list[str]] = []
_level = 0


def _log(level: int, text: bytes, _: object) -> None:
    global _level
    _level = _level if level == CONTINUATION else level
    line = text.decode(errors="replace")
    for capture in _captures:
        capture.append(line)
    if _level == ERROR:
        # If the library goes on to abort, this is all that the server can report.
        sys.stderr.write(line)


log_callback: Any = llama_cpp.llama_log_callback(_log)
llama_cpp.llama_log_set(log_callback, ctypes.c_void_p())
llama_cpp.llama_backend_init()


@contextlib.contextmanager
def captured_log() -> Iterator[list[str]]:
    """Collect what the library logs, at every level."""
    lines: list[str] = []
    _captures.append(lines)
    try:
        yield lines
    finally:
        _captures.pop()


def address(data: memoryview) -> Any:
    """A pointer to bytes, without copying them."""
    return np.frombuffer(data, np.uint8).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))


def ggml(name: str, result: Any, *arguments: Any) -> Any:
    """Declare a ggml function on the bindings' own handle; a second would have its own devices."""
    function = getattr(llama_cpp.llama_cpp._lib, name)
    function.restype = result
    function.argtypes = arguments
    return function
