"""Who a request comes from. What the server keeps of a request is shown to its caller alone."""

from hashlib import sha256
from typing import NewType

Caller = NewType("Caller", str)
# The user whose home this is: their commands, and the agents that they launch.
OWNER = Caller("owner")


def holder_of(key: bytes) -> Caller:
    """All the HTTP clients that send this key, which may be empty."""
    return Caller(sha256(key).hexdigest())
