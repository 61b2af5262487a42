"""The file in which a home keeps its keys."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from fireside.runtime.core import keys, system
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.files import atomic_write


def test_each_purpose_has_one_private_key_however_many_ask_at_once(home):
    with ThreadPoolExecutor(8) as threads:
        made = list(threads.map(keys.get_or_create, ["api", "worker"] * 4))
    assert (
        made == [keys.get_or_create("api"), keys.get_or_create("worker")] * 4 and made[0] != made[1]
    )
    assert system.is_private(keys.path())


def test_the_first_version_of_the_file_opens(home):
    with atomic_write(keys.path()) as file:
        file.write(b'{"version": 1, "keys": {"api": "stored"}}')
    keys.get_or_create("worker")
    assert keys.get_or_create("api") == "stored"


@pytest.mark.parametrize(
    ("content", "mode", "cause"),
    [
        (b"", 0o600, "damaged"),
        (b'{"version": 1, "keys": {"api": "\xff"}}', 0o600, "damaged"),
        (b'{"version": 2, "keys": {}}', 0o600, "later fireside"),
        (b'{"version": 1, "keys": {"api": "k"}}', 0o644, "other users"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused_and_left(home, content, mode, cause):
    with atomic_write(keys.path(), mode) as file:
        file.write(content)
    with pytest.raises(FiresideError, match=cause):
        keys.get_or_create("api")
    assert keys.path().read_bytes() == content
