"""The limits on time and memory under which a document is read."""

import atexit
from collections.abc import Callable
from typing import TypeVar

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.limited_process import LimitedProcess, Limits
from fireside.runtime.core.units import size
from fireside.runtime.documents.formats import DAMAGED_HINT

# Each limit grows with the file's size, from a base up to a maximum.
BASE_TIMEOUT_S, TIMEOUT_S_PER_MB, MAX_TIMEOUT_S = 30, 10, 300
BASE_MEMORY_BYTES, MEMORY_PER_FILE_BYTE, MAX_MEMORY_BYTES = 10**9, 20, 4 * 10**9

T = TypeVar("T")

# A command reads all of its files in this one child.
_shared_process = LimitedProcess()
atexit.register(_shared_process.close)


def read_with_limits(
    read: Callable[..., T],
    data: bytes,
    name: str,
    *args: object,
    process: LimitedProcess = _shared_process,
) -> T:
    """Call `read(data, name, *args)` in a child process. A crash is blamed on the file."""
    timeout_s = min(BASE_TIMEOUT_S + TIMEOUT_S_PER_MB * len(data) // 10**6, MAX_TIMEOUT_S)
    max_bytes = min(BASE_MEMORY_BYTES + MEMORY_PER_FILE_BYTE * len(data), MAX_MEMORY_BYTES)
    hint = "split it, or export the part that matters"
    try:
        return process.run(Limits(timeout_s, max_memory_bytes=max_bytes), read, data, name, *args)
    except TimeoutError:
        raise InvalidRequest(f"{name} takes more than {timeout_s} s to read", hint) from None
    except MemoryError:
        raise InvalidRequest(
            f"{name} takes more than {size(max_bytes)} of memory to read", hint
        ) from None
    except ChildProcessError:
        raise InvalidRequest(f"{name} is damaged", DAMAGED_HINT) from None
