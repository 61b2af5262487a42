"""The loaded models: which one a name means, loading it on demand, and making room for it."""

import asyncio
import contextlib
import functools
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from fireside.runtime import config
from fireside.runtime.engine.process import Engine, Notify
from fireside.runtime.engine.wire import Forget, Load
from fireside.runtime.errors import EngineError, NoRoom, NotFound
from fireside.runtime.model import Model
from fireside.runtime.request import Target
from fireside.runtime.settings import LoadOptions, checked, given, merged
from fireside.runtime.status import ModelStatus
from fireside.runtime.store import library
from fireside.runtime.store.header import read_header
from fireside.runtime.store.stored import StoredModel
from fireside.templates.events import Notice, Progress

log = logging.getLogger("fireside")


class Choice(NamedTuple):
    """What a name stands for."""

    stored: StoredModel
    preset: config.Preset
    adapter: str


def choose(name: str) -> Choice:
    """Resolve a model's or a preset's name, either of which may end in `+ADAPTER`."""
    preset = config.preset(name)
    try:
        return Choice(library.find(preset.model), preset, "")
    except NotFound:
        base, _, adapter = preset.model.rpartition("+")
        if not base or not adapter:
            raise
    preset = config.preset(base) if name == preset.model else structs.replace(preset, model=base)
    return Choice(library.find(preset.model), preset, adapter)


def ignore(event: Progress | Notice) -> None:
    """A `Notify` for clients that cannot be told."""


def _tell(notify: Notify, event: Progress | Notice) -> None:
    """Tell the client, and put a notice in the log too."""
    if isinstance(event, Notice):
        log.log(logging.WARNING if event.warning else logging.INFO, "%s", event.text)
    notify(event)


class Pool:
    def __init__(self, *, disk_cache: bool = True) -> None:
        self.disk_cache = disk_cache
        # A model whose engine has died stays here, so that the next one gets the same options.
        self._models: dict[Path, Model] = {}
        self._loads: dict[Path, asyncio.Task[Model]] = {}
        # Requests for one model pass in order, so that new ones cannot hold up a reload for ever.
        self._queues: defaultdict[Path, asyncio.Lock] = defaultdict(asyncio.Lock)
        # One load at a time, since each is fitted to the memory that the last one left.
        self._loading = asyncio.Lock()

    def use(
        self, target: Target, notify: Notify = ignore
    ) -> contextlib.AbstractAsyncContextManager[Model]:
        return self.hold(choose(target.name), target.load, notify)

    @contextlib.asynccontextmanager
    async def hold(self, choice: Choice, load: LoadOptions, notify: Notify) -> AsyncIterator[Model]:
        """A model that stays loaded until the block ends."""
        async with self._queues[choice.stored.path]:
            model = await self._ready(choice, checked(load), notify)
            model.users += 1
            model.idle.clear()
        try:
            if choice.adapter and choice.adapter not in (model.options.lora or {}):
                known = ", ".join(model.options.lora or {})
                raise NotFound(
                    f"{model.stored.name} has no adapter named {choice.adapter!r}",
                    f"its adapters are {known}" if known else "load one with --lora NAME=FILE",
                )
            yield model
        finally:
            model.users -= 1
            model.last_used = time.monotonic()
            if not model.users:
                model.idle.set()

    def status(self) -> list[ModelStatus]:
        return [model.status() for model in self._live()]

    async def unload(self, name: str | None = None) -> list[str]:
        """End one model's engine or its load, or all, and return their names."""
        known = {model.stored.path: model.stored.name for model in self._live()}
        known |= {path: load.get_name() for path, load in self._loads.items()}
        paths = [path for path in known if name in (None, known[path])]
        if name is not None and not paths:
            # By its path only now, since a model whose file is gone must still be unloadable.
            paths = [choose(name).stored.path]
            if paths[0] not in known:
                raise NotFound(f"{name} is not loaded", "`fireside ps` shows what is")
        await asyncio.gather(*map(self._end, paths))
        return [known[path] for path in paths]

    def forget(self, chat_id: str | None) -> None:
        for model in self._live():
            model.engine.send(Forget(chat_id))

    def _live(self) -> list[Model]:
        return [model for model in self._models.values() if not model.engine.failure]

    async def _ready(self, choice: Choice, load: LoadOptions, notify: Notify) -> Model:
        stored, path = choice.stored, choice.stored.path
        # config.toml's defaults fill gaps when loading, but are no reason to load again.
        defaults = config.preset("").load
        own = {k: v for k, v in given(choice.preset.load).items() if v != getattr(defaults, k)}
        wanted = merged(load, structs.replace(LoadOptions(), **own))
        if earlier := self._loads.get(path):
            await asyncio.wait([earlier])

        if model := self._models.get(path):
            changes = [f"--{name.replace('_', '-')}" for name in model.conflicts(wanted)]
            changes += ["its file"] if model.stored.modified != stored.modified else []
            if not model.engine.failure:
                if not changes:
                    return model
                when = " once its running requests end" if model.users else ""
                changed = ", ".join(changes)
                _tell(notify, Notice(f"reloading {stored.name}{when}: {changed} changed"))
                await model.idle.wait()
            await self._stop(model)
            adapters = (model.options.lora or {}) | (wanted.lora or {})
            wanted = merged(LoadOptions(lora=adapters or None), wanted, model.options)

        projector = str(stored.projector) if stored.projector else None
        options = merged(wanted, defaults, LoadOptions(mmproj=projector))
        # The load outlives a client that gives up, or one with a short time-out would never win.
        work = self._load(stored, options, functools.partial(_tell, notify))
        task = self._loads[path] = asyncio.create_task(work, name=stored.name)
        task.add_done_callback(
            lambda task: (self._loads.pop(path), task.cancelled() or task.exception())
        )
        await asyncio.wait([task])
        if task.cancelled():
            raise EngineError(f"{stored.name} was stopped while it was loading", "try again")
        return task.result()

    async def _load(self, stored: StoredModel, options: LoadOptions, tell: Notify) -> Model:
        tell(Progress("load", 0.0))
        header = await asyncio.to_thread(read_header, stored.path)
        draft = str(library.find(options.draft).path) if options.draft else None
        disk_cache = options.disk_cache if self.disk_cache else 0.0
        resolved = structs.replace(options, draft=draft, disk_cache=disk_cache)
        async with self._loading:
            while True:
                load = Load(stored.name, str(stored.path), resolved, compromise=not self._idle())
                try:
                    engine, loaded = await Engine.start(load, tell)
                    break
                except NoRoom:
                    if load.compromise:
                        raise
                if idle := self._idle():
                    oldest = min(idle, key=lambda model: model.last_used)
                    tell(Notice(f"unloading {oldest.stored.name} to make room for {stored.name}"))
                    await self._stop(oldest)
            model = self._models[stored.path] = Model(stored, header, options, engine, loaded)
        await model.probe()
        if not header.template and not header.embeds:
            text = (
                f"{stored.name} has no chat template, so it gets ChatML; --template gives another"
            )
            tell(Notice(text, warning=True))
        return model

    def _idle(self) -> list[Model]:
        """The models that no request is using or about to use."""
        unused = (model for model in self._live() if not model.users)
        return [model for model in unused if not self._queues[model.stored.path].locked()]

    async def _end(self, path: Path) -> None:
        if load := self._loads.get(path):
            load.cancel()
            await asyncio.wait([load])
        if model := self._models.get(path):
            await self._stop(model)

    async def _stop(self, model: Model) -> None:
        if self._models.get(model.stored.path) is model:
            del self._models[model.stored.path]
        await model.engine.stop()
