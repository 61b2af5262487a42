"""Installing the service so that it either serves, or all is left as it was."""

import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

from fireside.cli.service.definition import Definition
from fireside.cli.service.launchd import Launchd
from fireside.cli.service.manager import MARK, Manager
from fireside.cli.service.systemd import Systemd
from fireside.runtime.core import logfile
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.ipc import discovery

POLL_SECONDS = 0.2


def find_manager() -> Manager:
    if shutil.which("launchctl"):
        return Launchd()
    if shutil.which("systemctl"):
        return Systemd()
    raise FiresideError(
        "this machine has neither systemd nor launchd",
        "have its own service manager run `fireside serve`",
    )


def installed(manager: Manager) -> bytes | None:
    """The service's definition, if there is one."""
    if not manager.file.exists():
        return None
    if MARK.encode() not in (content := manager.file.read_bytes()):
        raise FiresideError(
            f"{manager.file} was not written by fireside, and is left alone",
            "stop that service and move its file away, to let fireside manage one",
        )
    return content


def installed_definition(manager: Manager) -> Definition | None:
    if not (content := installed(manager)):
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


def install(manager: Manager, wanted: Definition) -> str:
    """Have that `fireside serve` run from now on, and return its address once it listens."""
    command = [str(Path(sys.argv[0]).absolute()), "serve", *wanted.arguments()]
    before, definition = installed(manager), manager.definition(command, wanted.environment())
    # A manager that cannot be reached fails here, before anything is written.
    manager.process()
    try:
        _start(manager, definition)
        return _address(manager)
    except FiresideError as error:
        # Or the manager would start it again every few seconds, for good.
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
    # It may hold keys.
    manager.file.touch(0o600)
    manager.file.chmod(0o600)
    manager.file.write_bytes(definition)
    manager.start()


def _address(manager: Manager) -> str:
    """A large model may take minutes to load, so this waits for as long as the process lives."""
    process = manager.process()
    while process and manager.process() == process:
        if url := discovery.api_urls().get(process):
            return url
        time.sleep(POLL_SECONDS)
    cause = logfile.last_error(process) if process else None
    raise FiresideError(
        f"the server ended as it started{f': {cause}' if cause else ''}",
        "`fireside serve` with the same options shows all that it says",
    )
