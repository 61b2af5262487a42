"""What a server's routes share: the pool, the options it was started with, and its way to stop."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web
from msgspec import Struct, structs

from fireside.runtime import background, config
from fireside.runtime.errors import Busy, InvalidRequest, NotFound
from fireside.runtime.pool import Pool
from fireside.runtime.request import ChatRequest, Target
from fireside.runtime.server.metrics import Metrics
from fireside.runtime.settings import LoadOptions, merged
from fireside.runtime.store import library
from fireside.templates.events import Notice, Progress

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
        self._file = stored(options.model).path if options.model else None

    @property
    def default_name(self) -> str | None:
        return public_name(self.options.model) if self.options.model else None

    def names(self) -> list[str]:
        """Every name that a request may give, MODEL's first."""
        names = []
        if self.options.model and self.default_name:
            load = merged(self.options.load, config.preset(_base(self.options.model)).load)
            base = _base(self.default_name)
            names += [self.default_name, base, *(f"{base}+{name}" for name in load.lora or {})]
        names += [model.name for model in library.models()]
        for preset in config.preset_names():
            names += [preset, *(f"{preset}+{a}" for a in config.preset(preset).load.lora or {})]
        return list(dict.fromkeys(names))

    def target(self, name: str | None) -> Target:
        """The model that answers to `name` from the network, where a name is never a path."""
        model = self.options.model
        if not name:
            if not model:
                known = ", ".join(self.names()) or "none; run `fireside pull MODEL`"
                raise InvalidRequest("the request names no model", f"the known models: {known}")
            return self.with_options(Target(model))
        if model and self.default_name and _base(name) in (_base(model), _base(self.default_name)):
            return self.with_options(Target(_base(model) + name.removeprefix(_base(name))))
        try:
            if name.lstrip().startswith(("/", "~", ".")):
                raise NotFound("a request cannot name a model by its path")
            stored(name)
        except (NotFound, InvalidRequest) as error:
            if model and self.options.catch_all:
                return self.with_options(Target(model))
            hint = f"the known models: {', '.join(self.names()) or 'none yet'}"
            raise NotFound(error.message, hint) from None
        return self.with_options(Target(name))

    def with_options(self, target: Target) -> Target:
        """`target` over the server's load options: all of them for MODEL, else the machine's."""
        load = self.options.load
        if self._file and not self._is_default(target):
            load = structs.replace(
                load, ctx=None, gpu_layers=None, mmproj=None, lora=None, draft=None
            )
        return Target(target.name, merged(target.load, load))

    def with_template(self, chat: ChatRequest) -> ChatRequest:
        if chat.template is None and self.options.template and self._is_default(chat.target):
            return structs.replace(chat, template=self.options.template)
        return chat

    def _is_default(self, target: Target) -> bool:
        return target.name == self.options.model or stored(target.name).path == self._file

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


def stored(name: str) -> library.StoredModel:
    """The file behind a model's or a preset's name."""
    return library.find(_base(config.preset(_base(name)).model))


def public_name(name: str) -> str:
    """A model's name as clients see it: a file is known without its folder and ending."""
    return Path(name).name.replace(".gguf", "") if name.startswith("/") else name


def log_notice(event: Progress | Notice) -> None:
    if isinstance(event, Notice):
        log.info("%s%s", "warning: " if event.warning else "", event.text)


def _base(name: str) -> str:
    return name.partition("+")[0]
