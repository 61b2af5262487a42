"""A loopback hub that the command under test pulls from."""

import pytest

from tests.support.hub import Hub


@pytest.fixture
def hub(home, monkeypatch):
    with Hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server
