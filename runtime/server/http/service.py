"""What a server's routes share: its names, its loaded models, and its way to stop."""

import asyncio
import copy
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from fireside.runtime.core.errors import Busy
from fireside.runtime.core.requests import Target
from fireside.runtime.ipc import background
from fireside.runtime.models.registry import Registry
from fireside.runtime.server.http.directory import Directory, ServeOptions
from fireside.runtime.server.http.file_facts import FactsCache
from fireside.runtime.server.http.metrics import Metrics
from fireside.runtime.server.http.response_store import ResponseStore

# How long running requests have to finish when the server is told to stop.
DRAIN_SECONDS = 30

log = logging.getLogger("fireside")


class Service:
    def __init__(self, options: ServeOptions, *, in_background: bool = False) -> None:
        self.in_background = in_background
        self.registry = Registry(options.keep_alive)
        self.directory = Directory(options)
        self.facts = FactsCache()
        self.metrics = Metrics(self.registry)
        self.responses = ResponseStore()
        self.owns_socket = False
        # Set when the server should take no more requests, and exit after the running ones.
        self.closing = asyncio.Event()
        self.running: set[asyncio.Timeout] = set()
        self.last_used = time.monotonic()
        # What ends the thought of each running reply that has a `reply_id`.
        self.thought_enders: dict[str, Callable[[], None]] = {}
        # The private ports that are open for agents.
        self.endpoints: set[web.AppRunner] = set()

    @property
    def is_dispensable(self) -> bool:
        """Whether the next command could as well start another server."""
        return self.in_background and not self.endpoints

    def with_default(self, target: Target) -> "Service":
        """The same models and requests, for clients whose default model is `target`."""
        other = copy.copy(self)
        other.directory = self.directory.with_default(target)
        return other

    @asynccontextmanager
    async def admit(self) -> AsyncIterator[None]:
        """Count a request as running, so that `stop` can end it with an error."""
        try:
            async with asyncio.timeout(None) as deadline:
                self.running.add(deadline)
                try:
                    yield
                finally:
                    self.running.discard(deadline)
                    self.last_used = time.monotonic()
        except TimeoutError:
            if not deadline.expired():
                raise
            raise Busy("the server was stopped", "send the request again when it is back") from None

    def release_socket(self) -> None:
        """Leave the socket's path to the next server. Open connections go on."""
        if self.owns_socket:
            self.owns_socket = False
            background.socket_path().unlink(missing_ok=True)

    def close(self) -> None:
        self.release_socket()
        self.facts.close()
        self.closing.set()

    def stop(self) -> None:
        """Close, and fail the requests that are still running."""
        self.close()
        while self.running:
            self.running.pop().reschedule(0)


SERVICE = web.AppKey("service", Service)
