"""A resumable HTTP download, for models and for wheels.

huggingface_hub's downloader does not resume in a new process, and without Xet it refuses files
over 50 GB.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import httpx2

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.store.reporter import Reporter
from fireside.runtime.store.retry import with_retries

# The hub may refuse to send more than 50 GB in one response, but sends any file in ranges.
MAX_RANGE_BYTES = 20 * 10**9

# Sends a GET with these headers, and raises if the status is an error.
OpenStream = Callable[[dict[str, str]], AbstractContextManager[httpx2.Response]]


def download(
    open_stream: OpenStream,
    path: Path,
    reporter: Reporter,
    *,
    label: str,
    server: str,
    total_bytes: int | None = None,
    fail_if_offline: bool = False,
) -> None:
    """Append to `path` until it is complete. `server` names the source in messages.

    Without `total_bytes`, the file is complete when a response ends cleanly.
    """

    def stored_bytes() -> int:
        return path.stat().st_size

    def fetch_rest() -> None:
        if total_bytes is None:
            _append_range(open_stream, path, reporter, label, None)
            return
        while (start := stored_bytes()) < total_bytes:
            _append_range(open_stream, path, reporter, label, total_bytes)
            if stored_bytes() <= start:
                raise FiresideError(f"{server} sent only a part of the file", "try again")

    path.touch()
    with_retries(
        fetch_rest, reporter.notify, server, fail_if_offline=fail_if_offline, progress=stored_bytes
    )


def _append_range(
    open_stream: OpenStream, path: Path, reporter: Reporter, label: str, total_bytes: int | None
) -> None:
    start = path.stat().st_size
    headers = {"Accept-Encoding": "identity"}
    if total_bytes and start + MAX_RANGE_BYTES < total_bytes:
        headers["Range"] = f"bytes={start}-{start + MAX_RANGE_BYTES - 1}"
    elif start:
        headers["Range"] = f"bytes={start}-"
    with open_stream(headers) as response:
        # A server that ignores Range sends the file from its start.
        if response.status_code != httpx2.codes.PARTIAL_CONTENT:
            start = 0
        content_length = int(response.headers.get("Content-Length", 0))
        announced_bytes = start + content_length if content_length else 0
        expected_bytes = total_bytes or announced_bytes
        reporter.progress(label, start, expected_bytes)
        with path.open("ab" if start else "wb") as out:
            for chunk in response.iter_bytes():
                out.write(chunk)
                reporter.progress(label, out.tell(), expected_bytes)
                if total_bytes and out.tell() > total_bytes:
                    break
            out.flush()
            os.fsync(out.fileno())
