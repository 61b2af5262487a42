"""Anonymous memory whose pages can be given back. Only the engine needs it, and imports it."""

import contextlib
import mmap
import sys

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
