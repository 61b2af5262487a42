"""Who a request comes from. What the server keeps of a request is shown to its caller alone."""

import functools
import hmac
import os
from typing import NewType

from fireside.runtime.core import keys
from fireside.runtime.core.errors import FiresideError

Caller = NewType("Caller", str)
# The user whose home this is: their commands, and the agents that they launch.
OWNER = Caller("owner")


def caller_for_key(key: bytes) -> Caller:
    """The one caller that stands for all HTTP clients that send this key, which may be empty.

    The name goes into the disk cache, where a plain digest would let guesses at the key be tested.
    """
    return Caller(hmac.digest(home_secret(), key, "sha256").hex())


@functools.cache
def home_secret() -> bytes:
    try:
        return keys.get_or_create("callers").encode()
    except (OSError, FiresideError):
        # As in a read-only home. HTTP clients then miss the disk cache after a restart.
        return os.urandom(32)
