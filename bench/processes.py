"""A child process with its descendants: starting, ending, and what they use."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from fireside.runtime.core import bindings
from fireside.runtime.core.errors import FiresideError

FIRESIDE_PROGRAM = Path(sys.executable).with_name("fireside")
# The user's own settings would take a program off its defaults.
SETTINGS = ("FIRESIDE_", "LLAMA_ARG_", "OLLAMA_", "LLM_", "OPENAI_")
POLL = 0.1
PATIENCE = 300
# Less than this share of a core counts as idle.
IDLE = 0.15


class Process:
    def __init__(self, command: Sequence[object], variables: dict[str, str], log: Path) -> None:
        self.command = [str(word) for word in command]
        self.variables = variables
        self.log = log

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.child = subprocess.Popen(
                self.command,
                env=environment(self.variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def stop(self) -> None:
        family = self.family()
        self.child.terminate()
        psutil.wait_procs(family, timeout=10)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.child.pid, signal.SIGKILL)
        self.child.wait()

    async def listening(self, port: int) -> None:
        deadline = time.monotonic() + PATIENCE
        while self.child.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return
            await asyncio.sleep(POLL)
        raise self.failure("did not start")

    def failure(self, what: str) -> FiresideError:
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-15:])
        return FiresideError(f"`{' '.join(self.command)}` {what}; its log ends:\n{tail}")

    def family(self) -> list[psutil.Process]:
        if self.child.poll() is not None:
            return []
        parent = psutil.Process(self.child.pid)
        return [parent, *parent.children(recursive=True)]

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
        return total

    async def settle(self, quiet: float) -> None:
        """Wait until the family has been idle for `quiet` seconds on end."""
        began = busy = time.monotonic()
        while time.monotonic() - busy < quiet:
            before = self.cpu_seconds()
            await asyncio.sleep(POLL)
            if self.cpu_seconds() - before > IDLE * POLL:
                busy = time.monotonic()
            if busy - began > PATIENCE:
                raise self.failure("never went idle")

    def memory(self) -> int:
        """Resident bytes, with a file that several of the family map counted once.

        The proportional set size would also divide the model's file between rival servers.
        """
        private = 0
        files: Counter[str] = Counter()
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                for area in process.memory_maps():
                    private += area.anonymous
                    files[area.path] = max(files[area.path], area.rss - area.anonymous)
        return private + files.total()


async def call(command: Sequence[object], variables: dict[str, str], stdin: str = "") -> str:
    """Run a command to its end, and return its output."""
    words = [str(word) for word in command]
    pipe = subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        *words, env=environment(variables), stdin=pipe, stdout=pipe, stderr=pipe
    )
    output, errors = await child.communicate(stdin.encode())
    if child.returncode:
        raise FiresideError(f"`{' '.join(words)}` failed:\n{errors.decode()[-2000:]}")
    return output.decode()


def environment(variables: dict[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith(SETTINGS)}
    # Each server has a home of its own, and would otherwise set up an engine there.
    return kept | {bindings.ENV_VAR: str(bindings.require())} | variables


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
