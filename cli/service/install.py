"""Install the service, and roll back if its server does not start."""

import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

from fireside.cli.service.definition import Definition
from fireside.cli.service.launchd import Launchd
from fireside.cli.service.manager import MARKER, Manager
from fireside.cli.service.systemd import Systemd
from fireside.runtime.core import logfile
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.ipc import discovery

POLL_INTERVAL_S = 0.2


def find_manager() -> Manager:
    if shutil.which("launchctl"):
        return Launchd()
    if shutil.which("systemctl"):
        return Systemd()
    raise FiresideError(
        "this machine has neither systemd nor launchd",
        "have its own service manager run `fireside serve`",
    )


def read_service_file(manager: Manager) -> bytes | None:
    """The content of the service's file, or None if no service is installed."""
    if not manager.file.exists():
        return None
    if MARKER.encode() not in (content := manager.file.read_bytes()):
        raise FiresideError(
            f"{manager.file} was not written by fireside, and is left alone",
            "stop that service and move its file away, to let fireside manage one",
        )
    return content


def read_definition(manager: Manager) -> Definition | None:
    if not (content := read_service_file(manager)):
        return None
    try:
        command, variables = manager.parse(content)
        if command[1:2] != ["serve"]:
            raise ValueError
        return Definition.parse(command[2:], variables)
    except ValueError:
        raise FiresideError(
            f"{manager.file} has been edited, and its options cannot be read",
            "run `fireside service install --reset` with all the options that it should have",
        ) from None


def install(manager: Manager, new_definition: Definition) -> str:
    """Install and start the service, and return its address once it listens."""
    command = [str(Path(sys.argv[0]).absolute()), "serve", *new_definition.arguments()]
    before, definition = (
        read_service_file(manager),
        manager.definition(command, new_definition.environment()),
    )
    # A manager that cannot be reached fails here, before anything is written.
    manager.pid()
    try:
        _start(manager, definition)
        return _wait_for_url(manager)
    except FiresideError as error:
        # Roll back, or the manager would restart the failing server every few seconds.
        with suppress(FiresideError):
            if before:
                _start(manager, before)
                error.cause += "; the service is back to its earlier options"
            else:
                manager.remove()
                error.cause += "; no service is installed"
        if not before:
            manager.file.unlink(missing_ok=True)
        raise


def _start(manager: Manager, definition: bytes) -> None:
    manager.file.parent.mkdir(parents=True, exist_ok=True)
    # The definition may hold API keys.
    manager.file.touch(0o600)
    manager.file.chmod(0o600)
    manager.file.write_bytes(definition)
    manager.start()


def _wait_for_url(manager: Manager) -> str:
    """Wait for the server's address, with no timeout, since a model may take minutes to load."""
    pid = manager.pid()
    while pid and manager.pid() == pid:
        if url := discovery.api_urls().get(pid):
            return url
        time.sleep(POLL_INTERVAL_S)
    cause = logfile.last_error(pid) if pid else None
    raise FiresideError(
        f"the server ended as it started{f': {cause}' if cause else ''}",
        "`fireside serve` with the same options shows all that it says",
    )
