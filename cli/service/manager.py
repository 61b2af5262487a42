"""The interface of a service manager, and a helper that runs its command-line tool."""

import subprocess
from pathlib import Path
from typing import Protocol

from fireside.runtime.core.errors import FiresideError

# A file without this is the user's own, and is never replaced or removed.
MARKER = "Written by `fireside service install`, which replaces any edit."
# Running requests get 30 seconds, and then the engines save their cached prompts.
STOP_TIMEOUT_S = 60


class Manager(Protocol):
    @property
    def file(self) -> Path:
        """The path of the service's definition."""

    @property
    def lifetime(self) -> str:
        """When the service runs, in words for the user."""

    def definition(self, command: list[str], variables: dict[str, str]) -> bytes:
        """The file's content, with MARKER in it."""

    def parse(self, content: bytes) -> tuple[list[str], dict[str, str]]:
        """The reverse of `definition`. Raises ValueError if an edit has hidden either part."""

    def start(self) -> None:
        """Run what the file says, now and at each login, in place of what it said before."""

    def remove(self) -> None:
        """Stop the service and delete its file."""

    def pid(self) -> int | None:
        """The server's process id, if it runs."""


def call(*command: str) -> str:
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        reason = " ".join(result.stderr.split()) or f"status {result.returncode}"
        raise FiresideError(
            f"`{' '.join(command)}` failed: {reason}",
            "run this in a login session of your own, not under su or sudo or in a container",
        )
    return result.stdout
