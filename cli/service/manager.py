"""A service manager: what systemd and launchd each provide, and installing through either."""

import subprocess
import sys
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

from fireside.cli.service.definition import Definition
from fireside.runtime.core import logfile
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.ipc import discovery

# A file without this is the user's own, and is never replaced or removed.
MARKER = "Written by `fireside service install`, which replaces any edit."
# Running requests get 30 seconds, and then the engines save their cached prompts.
STOP_TIMEOUT_S = 60
POLL_INTERVAL_S = 0.2


class Manager(ABC):
    # The unit file or the plist.
    file: Path
    # When the service runs, in words for the user.
    lifetime: str

    @abstractmethod
    def render(self, command: list[str], variables: dict[str, str]) -> bytes:
        """The file's content, with MARKER in it."""

    @abstractmethod
    def parse(self, content: bytes) -> tuple[list[str], dict[str, str]]:
        """The reverse of `render`. Raises ValueError if an edit has hidden either part."""

    @abstractmethod
    def start(self) -> None:
        """Run what the file says, now and at each login, in place of what it said before."""

    @abstractmethod
    def remove(self) -> None:
        """Stop the service and delete its file."""

    @abstractmethod
    def pid(self) -> int | None:
        """The server's process id, if it runs."""

    def read_file(self) -> bytes | None:
        """The content of the service's file, or None if no service is installed."""
        if not self.file.exists():
            return None
        if MARKER.encode() not in (content := self.file.read_bytes()):
            raise FiresideError(
                f"{self.file} was not written by fireside, and is left alone",
                "stop that service and move its file away, to let fireside manage one",
            )
        return content

    def read_definition(self) -> Definition | None:
        if not (content := self.read_file()):
            return None
        try:
            command, variables = self.parse(content)
            if command[1:2] != ["serve"]:
                raise ValueError
            return Definition.parse(command[2:], variables)
        except ValueError:
            raise FiresideError(
                f"{self.file} has been edited, and its options cannot be read",
                "run `fireside service install --reset` with all the options that it should have",
            ) from None

    def install(self, definition: Definition) -> str:
        """Start the service and return its address, or roll back if its server does not start."""
        command = [str(Path(sys.argv[0]).absolute()), "serve", *definition.arguments()]
        before = self.read_file()
        content = self.render(command, definition.environment())
        # A manager that cannot be reached fails here, before anything is written.
        self.pid()
        try:
            self._write_and_start(content)
            return self._wait_for_url()
        except FiresideError as error:
            # Roll back, or the manager would restart the failing server every few seconds.
            with suppress(FiresideError):
                if before:
                    self._write_and_start(before)
                    error.cause += "; the service is back to its earlier options"
                else:
                    self.remove()
                    error.cause += "; no service is installed"
            if not before:
                self.file.unlink(missing_ok=True)
            raise

    def _write_and_start(self, content: bytes) -> None:
        self.file.parent.mkdir(parents=True, exist_ok=True)
        # The file may hold API keys.
        self.file.touch(0o600)
        self.file.chmod(0o600)
        self.file.write_bytes(content)
        self.start()

    def _wait_for_url(self) -> str:
        """Wait for the server's address. There is no timeout, since a load may take minutes."""
        pid = self.pid()
        while pid and self.pid() == pid:
            if url := discovery.api_urls().get(pid):
                return url
            time.sleep(POLL_INTERVAL_S)
        cause = logfile.last_error(pid) if pid else None
        raise FiresideError(
            f"the server ended as it started{f': {cause}' if cause else ''}",
            "`fireside serve` with the same options shows all that it says",
        )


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
