"""What a server's routes share: the pool, the options it was started with, and its way to stop."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web
from msgspec import Struct, structs

from fireside.runtime import background, config
from fireside.runtime.errors import Busy, InvalidRequest, NotFound
from fireside.runtime.pool import Pool, choose
from fireside.runtime.request import ChatRequest, Target
from fireside.runtime.server.metrics import Metrics
from fireside.runtime.settings import LoadOptions, merged
from fireside.runtime.store import library

log = logging.getLogger("fireside")


class Options(Struct, frozen=True):
    """What `fireside serve` was told about models."""

    model: str | None = None
    load: LoadOptions = LoadOptions()
    template: str | None = None
    catch_all: bool = False
    disk_cache: bool = True


class Service:
    def __init__(self, options: Options, *, in_background: bool = False) -> None:
        self.options = options
        self.in_background = in_background
        self.pool = Pool(disk_cache=options.disk_cache)
        self.metrics = Metrics(self.pool)
        self.owns_socket = False
        # Set when the server should take no more requests, and exit after the running ones.
        self.closing = asyncio.Event()
        self.running: set[asyncio.Timeout] = set()
        self.last_used = time.monotonic()
        self._default = choose(options.model) if options.model else None

    def names(self) -> list[str]:
        """Every name that a request may give, MODEL's first."""
        names = list(self._default_names())
        names += [model.name for model in library.models() if not model.name.startswith("/")]
        for preset in config.preset_names():
            names += [preset, *(f"{preset}+{a}" for a in config.preset(preset).load.lora or {})]
        return list(dict.fromkeys(names))

    @property
    def default_name(self) -> str:
        return public_name(self.options.model or "")

    def _default_names(self) -> dict[str, str]:
        """MODEL alone and with each of its adapters, by the names that clients see."""
        if not self.options.model or not self._default:
            return {}
        base = self.options.model.removesuffix(f"+{self._default.adapter}")
        adapters = merged(self.options.load, self._default.preset.load).lora or {}
        names = [self.options.model, base, *(f"{base}+{adapter}" for adapter in adapters)]
        return {public_name(name): name for name in names}

    def target(self, name: str) -> Target:
        """The model that answers to a name from the network."""
        try:
            return self.with_options(Target(self._resolve(name)))
        except (NotFound, InvalidRequest) as error:
            if self.options.model and self.options.catch_all:
                return self.with_options(Target(self.options.model))
            known = ", ".join(self.names()) or "none; run `fireside pull MODEL`"
            raise type(error)(error.message, f"the known models: {known}") from None

    def _resolve(self, name: str) -> str:
        # Ollama's clients may add this tag to any name.
        name = name.removesuffix(":latest")
        if own := self._default_names().get(name or self.default_name):
            return own
        if not name:
            raise InvalidRequest("the request names no model")
        if name.startswith("/"):
            raise NotFound("a request cannot name a model by its path")
        choose(name)
        return name

    def with_options(self, target: Target) -> Target:
        """`target` over the server's load options: all of them for MODEL, else the machine's."""
        load = self.options.load
        if self._default and not self._is_default(target):
            load = structs.replace(
                load, ctx=None, gpu_layers=None, mmproj=None, lora=None, draft=None
            )
        return Target(target.name, merged(target.load, load))

    def with_template(self, chat: ChatRequest) -> ChatRequest:
        if chat.template is None and self.options.template and self._is_default(chat.target):
            return structs.replace(chat, template=self.options.template)
        return chat

    def _is_default(self, target: Target) -> bool:
        if not self._default or target.name == self.options.model:
            return bool(self._default)
        return choose(target.name).stored.path == self._default.stored.path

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
        self.closing.set()

    def stop(self) -> None:
        """Close, and fail the requests that are still running."""
        self.close()
        while self.running:
            self.running.pop().reschedule(0)


SERVICE = web.AppKey("service", Service)


def public_name(name: str) -> str:
    """A model's name as clients see it: a file is known without its folder and ending."""
    return Path(name).name.replace(".gguf", "") if name.startswith("/") else name
