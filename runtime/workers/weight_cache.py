"""The folder in which ggml's RPC server keeps the tensors that it was sent."""

import shutil
from pathlib import Path

# With less free disk than this, a write to the cache may have been cut short.
MIN_FREE_DISK_BYTES = 10**8


class WeightCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # ggml writes a tensor straight to its file, so a killed worker may have truncated the last.
        for newest in self._newest_first()[:1]:
            newest.unlink()

    def trim(self, max_bytes: int) -> None:
        """Keep the newest files up to `max_bytes`, or none if the disk is nearly full."""
        if shutil.disk_usage(self.folder).free < MIN_FREE_DISK_BYTES:
            max_bytes = 0
        total_bytes = 0
        for file in self._newest_first():
            total_bytes += file.stat().st_size
            if total_bytes > max_bytes:
                file.unlink()

    def _newest_first(self) -> list[Path]:
        return sorted(self.folder.iterdir(), key=lambda file: -file.stat().st_mtime_ns)
