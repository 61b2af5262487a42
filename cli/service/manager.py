"""What fireside needs of a service manager, and the one way to call its program."""

import subprocess
from pathlib import Path
from typing import Protocol

from fireside.runtime.core.errors import FiresideError

# A file without this is the user's own, and is never replaced or removed.
MARK = "Written by `fireside service install`, which replaces any edit."
# Running requests get 30 seconds, and then the engines save their cached prompts.
STOP_SECONDS = 60


class Manager(Protocol):
    @property
    def file(self) -> Path:
        """Where the service's definition lies."""

    @property
    def lifetime(self) -> str:
        """When the service runs, in words for the user."""

    def definition(self, command: list[str], variables: dict[str, str]) -> bytes:
        """The file's content, with MARK in it."""

    def parse(self, content: bytes) -> tuple[list[str], dict[str, str]]:
        """The reverse of `definition`. Raises ValueError if an edit has hidden either part."""

    def start(self) -> None:
        """Run what the file says, now and at each login, in place of what it said before."""

    def remove(self) -> None:
        """Stop the service and delete its file."""

    def process(self) -> int | None:
        """The server's process id, if it runs."""


def call(*command: str) -> str:
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        reason = " ".join(done.stderr.split()) or f"status {done.returncode}"
        raise FiresideError(
            f"`{' '.join(command)}` failed: {reason}",
            "run this in a login session of your own, not under su or sudo or in a container",
        )
    return done.stdout
