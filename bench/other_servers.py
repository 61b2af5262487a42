"""Runs any OpenAI-compatible server from a command line, as `--server` gives it."""

import asyncio
import re
import shlex
import shutil
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from subprocess import TimeoutExpired
from typing import Self

from bench.processes import Process
from bench.servers import Server, ServerConfig
from fireside.runtime.core.errors import FiresideError

PLACEHOLDER = re.compile(r"\{(\w+)\}")
REQUIRED, OPTIONAL = {"model", "port"}, {"threads", "ctx", "parallel"}
HINT = "write it as 'NAME=PROGRAM -m {model} --port {port} -t {threads} -c {ctx} -np {parallel}'"
# The folders of a path, which may follow a flag's "=".
FOLDERS = re.compile(r"[^=]*[/\\]")
VERSION_TIMEOUT_S = 20


@dataclass(frozen=True)
class ServerCommand:
    name: str
    words: list[str]

    @classmethod
    def parse(cls, option: str) -> "ServerCommand":
        name, _, command = option.partition("=")
        if not re.fullmatch(r"[\w.-]+", name):
            raise FiresideError("a --server does not start with its name", HINT)
        try:
            words = shlex.split(command)
        except ValueError as error:
            raise FiresideError(f"the command of {name} cannot be read: {error}", HINT) from None
        placeholders = set(PLACEHOLDER.findall(command))
        if unknown := placeholders - REQUIRED - OPTIONAL:
            raise FiresideError(f"the command of {name} has an unknown {{{min(unknown)}}}", HINT)
        if missing := REQUIRED - placeholders:
            raise FiresideError(f"the command of {name} lacks {{{min(missing)}}}", HINT)
        if not shutil.which(words[0]):
            raise FiresideError(f"{words[0]}, in the command of {name}, is not a program", HINT)
        return cls(name, words)

    def fill(self, **values: object) -> list[str]:
        return [PLACEHOLDER.sub(lambda match: str(values[match[1]]), word) for word in self.words]

    def without_folders(self) -> str:
        """Return the command as results record it, since they are published."""
        return " ".join(FOLDERS.sub("", word) for word in self.words)


class OtherServer(Server):
    def __init__(self, config: ServerConfig, command: ServerCommand, parallel: int) -> None:
        super().__init__(config)
        self.command = command
        self.process = Process(self._words(parallel), {}, self.home / "log")

    async def __aenter__(self) -> Self:
        # The whole command goes first, since its first word may be only an interpreter.
        words = self.process.command
        version = await self._version(words) or await self._version(words[:1]) or "no version"
        self.note = f"{self.command.name} ({version}) as `{self.command.without_folders()}`"
        return await super().__aenter__()

    async def set_parallel(self, parallel: int) -> bool:
        """Restart with this many slots, unless the command stays the same. Return whether it did.

        Spare slots would weaken a server that splits its context, or drafts only with one slot.
        """
        if (words := self._words(parallel)) == self.process.command:
            return False
        self.process.command = words
        await self.restart()
        return True

    def _words(self, parallel: int) -> list[str]:
        model, threads, ctx = self.config.model, self.config.threads, self.config.ctx
        return self.command.fill(
            model=model, port=self.port, threads=threads, ctx=ctx, parallel=parallel
        )

    async def _version(self, words: list[str]) -> str | None:
        process = Process([*words, "--version"], {}, self.home / f"version-{len(words)}")
        process.start()
        with suppress(TimeoutExpired):
            await asyncio.to_thread(process.child.wait, VERSION_TIMEOUT_S)
        succeeded = process.child.returncode == 0
        process.stop()
        output = process.log.read_text(errors="replace") if succeeded else ""
        lines = [line.strip() for line in output.splitlines() if not FOLDERS.search(line)]
        # A log line may come first, so prefer one that says "version".
        return next(chain((line for line in lines if "version" in line.lower()), lines), None)
