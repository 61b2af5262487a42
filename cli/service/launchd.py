"""The service as a launchd agent, on macOS."""

import plistlib
import re
import time
from pathlib import Path
from xml.parsers.expat import ExpatError

from msgspec import ValidationError, convert

from fireside.cli.service.manager import MARKER, POLL_INTERVAL_S, STOP_TIMEOUT_S, Manager, call
from fireside.runtime.core import system
from fireside.runtime.core.errors import FiresideError

LABEL = "fireside.serve"


class Launchd(Manager):
    lifetime = "it starts when you log in"

    def __init__(self) -> None:
        self._domain = f"gui/{system.user_id()}"
        self._target = f"{self._domain}/{LABEL}"
        self.file = Path.home() / f"Library/LaunchAgents/{LABEL}.plist"

    def render(self, command: list[str], variables: dict[str, str]) -> bytes:
        agent = {
            "Label": LABEL,
            "ProgramArguments": command,
            "EnvironmentVariables": variables,
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ExitTimeOut": STOP_TIMEOUT_S,
            # Other kinds of agent have their processor time and disk throttled.
            "ProcessType": "Interactive",
        }
        try:
            return plistlib.dumps(agent).replace(
                b"<plist", f"<!-- {MARKER} -->\n<plist".encode(), 1
            )
        except ValueError:
            raise FiresideError(
                "an option or a variable holds a control code, which launchd's file cannot"
            ) from None

    def parse(self, content: bytes) -> tuple[list[str], dict[str, str]]:
        try:
            agent = plistlib.loads(content)
            command = convert(agent["ProgramArguments"], list[str])
            return command, convert(agent["EnvironmentVariables"], dict[str, str])
        except (ExpatError, LookupError, TypeError, ValidationError):
            raise ValueError from None

    def start(self) -> None:
        self._unload()
        call("launchctl", "enable", self._target)
        call("launchctl", "bootstrap", self._domain, str(self.file))
        # Loading only schedules the start.
        call("launchctl", "kickstart", self._target)

    def remove(self) -> None:
        self._unload()
        self.file.unlink()

    def pid(self) -> int | None:
        found = re.search(r"^\s*pid = (\d+)$", self._description() or "", re.MULTILINE)
        return int(found[1]) if found else None

    def _description(self) -> str | None:
        """None if the agent is not loaded."""
        try:
            return call("launchctl", "print", self._target)
        except FiresideError:
            return None

    def _unload(self) -> None:
        if self._description() is None:
            return
        call("launchctl", "bootout", self._target)
        # `bootout` returns before the server exits, and until then the label cannot be reloaded.
        deadline = time.perf_counter() + STOP_TIMEOUT_S + 10
        while self._description() is not None:
            if time.perf_counter() > deadline:
                raise FiresideError(f"launchd has not unloaded {self._target}", "try again")
            time.sleep(POLL_INTERVAL_S)
