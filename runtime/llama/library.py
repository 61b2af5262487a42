"""Initialize llama.cpp, route its log, and declare the ggml calls that the bindings leave out."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import DTypeLike, NDArray

BINDINGS_VERSION: str = llama_cpp.__version__
LOG_LEVEL_ERROR, LOG_LEVEL_CONTINUATION = 4, 5

# One type for a span of any length, since ctypes is slow to make a new one.
_Memory = ctypes.c_char * 2**40

_libraries = [llama_cpp.llama_cpp._lib]
if sys.platform == "win32":
    # Windows does not look for a symbol in a DLL's dependencies. These are loaded already.
    _folder = Path(llama_cpp.llama_cpp._lib._name).parent
    _libraries += [ctypes.CDLL(str(_folder / f"ggml{part}.dll")) for part in ("", "-base", "-cpu")]

# Each is called with every line, on the thread that logs it.
log_listeners: list[Callable[[str], None]] = []
_last_level = 0


def _log(level: int, text: bytes, _: object) -> None:
    global _last_level
    if level != LOG_LEVEL_CONTINUATION:
        _last_level = level
    line = text.decode(errors="replace")
    for listener in log_listeners:
        listener(line)
    if _last_level == LOG_LEVEL_ERROR:
        # If llama.cpp goes on to abort, this is all that the server can report.
        sys.stderr.write(line)


# Or ggml attaches a debugger as it aborts, whose backtrace buries the reason and may hold a prompt.
os.environ["GGML_NO_BACKTRACE"] = "1"
log_callback: Any = llama_cpp.llama_log_callback(_log)
llama_cpp.llama_log_set(log_callback, ctypes.c_void_p())
llama_cpp.llama_backend_init()


@contextlib.contextmanager
def capture_log() -> Iterator[list[str]]:
    """Collect what llama.cpp logs, at every level."""
    lines: list[str] = []
    log_listeners.append(lines.append)
    try:
        yield lines
    finally:
        log_listeners.pop()


def address(data: memoryview) -> Any:
    """A pointer to bytes, without copying them."""
    return np.frombuffer(data, np.uint8).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))


def view(pointer: Any, *shape: int) -> NDArray[Any]:
    """View native memory as an array, without copying it."""
    return array_at(ctypes.addressof(pointer.contents), pointer._type_._type_, *shape)


def array_at(start: int, dtype: DTypeLike, *shape: int) -> NDArray[Any]:
    memory: Any = _Memory.from_address(start)
    return np.ndarray(shape, dtype, memory)


def ggml(name: str, result: Any, *arguments: Any) -> Any:
    """Declare a ggml function on the bindings' handle. A second handle has its own devices."""
    # Indexing makes a new object, so that one module's declaration does not change another's.
    function: Any = next((each[name] for each in _libraries if hasattr(each, name)), None)
    if function is None:
        raise AttributeError(f"llama.cpp does not export {name}")
    function.restype = result
    function.argtypes = arguments
    return function


device_by_name = ggml("ggml_backend_dev_by_name", ctypes.c_void_p, ctypes.c_char_p)
