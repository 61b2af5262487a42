"""Installing the service so that it either serves, or all is left as it was."""

import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

from fireside.cli.service.launchd import Launchd
from fireside.cli.service.manager import MARK, Manager
from fireside.cli.service.systemd import Systemd
from fireside.runtime.core.config import absolute
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.ipc import background, logfile

# A service gets none of the shell's variables, so those that decide what it finds are passed on.
FOLDERS = ["FIRESIDE_HOME", "FIRESIDE_ENGINE", "OLLAMA_MODELS", "HF_HOME", "HF_HUB_CACHE"]
FOLDERS += ["HUGGINGFACE_HUB_CACHE", "XDG_DATA_HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"]
FOLDERS += ["XDG_RUNTIME_DIR"]
SETTINGS = ["PATH", "LD_LIBRARY_PATH", "FIRESIDE_KERNELS", "CUDA_VISIBLE_DEVICES"]
SETTINGS += ["HIP_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION", "GGML_VK_VISIBLE_DEVICES"]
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


def install(manager: Manager, arguments: list[str], api_key: str | None) -> str:
    """Have `fireside serve ARGUMENTS` run from now on, and return its address once it listens."""
    command = [str(Path(sys.argv[0]).absolute()), "serve", *arguments]
    # Other users can read a command line, but not the environment.
    variables = _variables() | ({"FIRESIDE_API_KEY": api_key} if api_key else {})
    before, definition = installed(manager), manager.definition(command, variables)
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
                error.message += "; the service is back to its earlier options"
            else:
                manager.remove()
                error.message += "; no service is installed"
        if not before:
            manager.file.unlink(missing_ok=True)
        raise


def _variables() -> dict[str, str]:
    given = os.environ
    folders = {name: absolute(given[name], Path.cwd()) for name in FOLDERS if given.get(name)}
    return folders | {name: given[name] for name in SETTINGS if name in given}


def _start(manager: Manager, definition: bytes) -> None:
    manager.file.parent.mkdir(parents=True, exist_ok=True)
    # It may hold the API key.
    manager.file.touch(0o600)
    manager.file.write_bytes(definition)
    manager.start()


def _address(manager: Manager) -> str:
    """A large model may take minutes to load, so this waits for as long as the process lives."""
    process = manager.process()
    while process and manager.process() == process:
        if url := background.addresses().get(process):
            return url
        time.sleep(POLL_SECONDS)
    cause = logfile.last_error(process) if process else None
    raise FiresideError(
        f"the server ended as it started{f': {cause}' if cause else ''}",
        "`fireside serve` with the same options shows all that it says",
    )
