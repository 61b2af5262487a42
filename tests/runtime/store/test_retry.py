"""A pull retries the hub's transient failures, and gives up on permanent ones."""

import contextlib
import random
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.store import retry
from tests.conftest import fireside
from tests.support.hub import Hub

DATA = random.Random(1).randbytes(100_000)
LIMITED = (429, {"Retry-After": 2})


@pytest.fixture
def hub(hub):
    hub.repos["a/m"] = {"m-Q4_K_M.gguf": DATA}
    return hub


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=seconds.append, time=time.time))
    return seconds


def test_the_command_reports_each_retry_and_finishes(hub):
    hub.faults = {"GET": [60_000, LIMITED]}
    done = fireside("pull", "a/m")
    assert done.returncode == 0
    assert "the connection to the hub failed; trying again in 1 s" in done.stderr
    assert "limiting your requests; trying again in 2 s" in done.stderr
    assert hub.downloads()[-1][1] == "bytes=60000-"


@pytest.mark.parametrize("stage", ["listing", "HEAD", "GET"])
@pytest.mark.parametrize(
    ("fault", "seconds"),
    [
        ("hang up", [1, 2]),
        (LIMITED, [2, 2]),
        ((429, {"RateLimit": '"api";r=0;t=55'}), [55, 55]),
        ((429, {"Retry-After": "soon"}), [1, 2]),
        ((503, {"Retry-After": 7}), [7, 7]),
        ((502, {"RateLimit": '"api";r=400;t=55'}), [1, 2]),
    ],
)
def test_every_request_is_retried_after_a_transient_fault(
    hub, pull_here, waits, stage, fault, seconds
):
    hub.faults = {stage: [fault, fault]}
    assert pull_here().path.read_bytes() == DATA
    assert waits == seconds


def test_retry_after_may_be_a_date(hub, pull_here, waits):
    hub.faults = {"GET": [(429, {"Retry-After": formatdate(time.time() + 200, usegmt=True)})]}
    pull_here()
    assert 100 < waits[0] <= 201


def test_a_download_resumes_after_a_drop_and_two_refused_connections(hub, pull_here, waits):
    with contextlib.ExitStack() as running:

        def start_storage(port=0):
            hub.storage = running.enter_context(Hub(port))
            hub.storage.repos = hub.repos

        def sleep(seconds):
            waits.append(seconds)
            running.close()
            if len(waits) == 3:
                start_storage(hub.storage.server_port)

        start_storage()
        hub.storage.stop_at, retry.time.sleep = 60_000, sleep
        assert pull_here().path.read_bytes() == DATA
    assert waits == [1, 2, 4]
    assert hub.storage.downloads() == [("m-Q4_K_M.gguf", "bytes=60000-")]


def test_a_download_that_makes_progress_is_always_retried(hub, pull_here, waits):
    hub.faults = {"GET": list(range(5000, 100_000, 5000))}
    assert pull_here().path.read_bytes() == DATA
    assert waits == [1] * 19


@pytest.mark.parametrize("ignores_range", [False, True])
def test_a_download_that_makes_no_progress_fails_after_five_retries(
    hub, pull_here, waits, ignores_range
):
    hub.faults, hub.ignores_range = {"GET": [60_000, 30_000] * 10}, ignores_range
    with pytest.raises(FiresideError, match="connection"):
        pull_here()
    assert waits == [1, 2, 4, 8, 16]


@pytest.mark.parametrize("refusal", [(404, {}), (403, {}), (429, {"Retry-After": 3600})])
def test_a_permanent_refusal_is_not_retried(hub, pull_here, waits, refusal):
    hub.refusal = refusal
    with pytest.raises(FiresideError):
        pull_here()
    assert waits == [] and len(hub.requests) == 1


def test_a_first_request_that_cannot_connect_is_not_retried(hub, pull_here, waits):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(FiresideError, match="check the network"):
        pull_here()
    assert waits == []
