"""A file that passes a limit, or crashes its reader, is refused by name."""

from contextlib import closing
from pathlib import Path

import pytest

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.limited_process import LimitedProcess
from fireside.runtime.documents import limits
from tests.runtime.core.test_limited_process import allocate, crash, spin


@pytest.mark.parametrize(
    ("read", "timeout_s", "message"),
    [
        (crash, 60, "f is damaged"),
        (allocate, 60, "f takes more than 200 MB of memory"),
        (spin, 0, "f takes more than 0 s"),
    ],
)
def test_the_refusal_names_the_file_and_the_limit(monkeypatch, read, timeout_s, message):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    monkeypatch.setattr(limits, "BASE_MEMORY_BYTES", 200 * 10**6)
    monkeypatch.setattr(limits, "BASE_TIMEOUT_S", timeout_s)
    with closing(LimitedProcess()) as process, pytest.raises(InvalidRequest, match=message):
        limits.read_with_limits(read, b"", "f", process=process)
