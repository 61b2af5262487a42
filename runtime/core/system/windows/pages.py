"""Anonymous memory on Windows, where `mmap` has no way to give pages back."""

import ctypes
import sys
import weakref
from ctypes import c_size_t, c_ulong, c_void_p

assert sys.platform == "win32"

MEM_COMMIT, MEM_RESERVE, MEM_DECOMMIT, MEM_RELEASE = 0x1000, 0x2000, 0x4000, 0x8000
PAGE_READWRITE = 4


class Pages:
    """All of them count towards the commit limit from the start, so a write can never fail."""

    def __init__(self, num_bytes: int) -> None:
        self._start = _allocate(None, num_bytes, MEM_RESERVE | MEM_COMMIT)
        array = (ctypes.c_char * num_bytes).from_address(self._start)
        weakref.finalize(array, _free, self._start, 0, MEM_RELEASE).atexit = False
        self.data = memoryview(array)

    def release(self, offset: int, num_bytes: int) -> None:
        _free(self._start + offset, num_bytes, MEM_DECOMMIT)
        _allocate(self._start + offset, num_bytes, MEM_COMMIT)


def _allocate(start: int | None, num_bytes: int, kind: int) -> int:
    allocate = ctypes.windll.kernel32.VirtualAlloc
    allocate.restype, allocate.argtypes = c_void_p, (c_void_p, c_size_t, c_ulong, c_ulong)
    if not (address := allocate(start, num_bytes, kind, PAGE_READWRITE)):
        raise ctypes.WinError()
    return int(address)


def _free(start: int, num_bytes: int, kind: int) -> None:
    ctypes.windll.kernel32.VirtualFree(c_void_p(start), c_size_t(num_bytes), kind)
