"""Give pages of memory back to the system. Only the engine needs this, and imports it."""

import contextlib
import ctypes
import mmap
import re
import sys
from collections.abc import Iterable
from pathlib import Path

if sys.platform == "win32":
    from fireside.runtime.core.system.windows.pages import Pages as Pages
else:

    class Pages:
        """Memory that starts as zeros, and takes RAM only for the pages that are written."""

        def __init__(self, num_bytes: int) -> None:
            self._mapping = mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE)
            self.data = memoryview(self._mapping)
            if sys.platform == "linux":
                # Or one write could take 2 MB. A kernel without huge pages refuses the advice.
                with contextlib.suppress(OSError):
                    self._mapping.madvise(mmap.MADV_NOHUGEPAGE)

        def release(self, offset: int, num_bytes: int) -> None:
            """Give whole pages back. Each then reads as zeros, or on macOS perhaps as before."""
            if sys.platform == "darwin":
                self._mapping.madvise(mmap.MADV_FREE_REUSABLE, offset, num_bytes)
            else:
                self._mapping.madvise(mmap.MADV_DONTNEED, offset, num_bytes)


def mapped_files() -> set[range]:
    """The addresses of the files that this process has mapped read-only. Only Linux tells."""
    with contextlib.suppress(OSError):
        spans = re.findall(rb"(?m)^(\w+)-(\w+) r--s ", Path("/proc/self/maps").read_bytes())
        return {range(int(start, 16), int(end, 16)) for start, end in spans}
    return set()


def release_mapped_files(spans: Iterable[range]) -> None:
    """Leave the pages of some `mapped_files` to the page cache. Each comes back when it is read."""
    if sys.platform == "linux":
        madvise = ctypes.CDLL(None).madvise
        for span in spans:
            madvise(ctypes.c_void_p(span.start), ctypes.c_size_t(len(span)), mmap.MADV_DONTNEED)
