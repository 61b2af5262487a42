"""Starts and ends engines, so that each is fitted to memory that is really free."""

import asyncio
from collections.abc import Callable

from msgspec import structs

from fireside.runtime.core.errors import NoRoom
from fireside.runtime.core.status import Share
from fireside.runtime.ipc.messages import Load
from fireside.runtime.models.client import EngineClient, Notify
from fireside.runtime.models.recipe import Recipe
from fireside.runtime.models.served import ServedModel
from fireside.runtime.placement.fit import SMALL_MODEL
from fireside.runtime.store import library
from fireside.runtime.store.header import Header, read_header
from fireside.templates.events import Notice

Models = Callable[[], list[ServedModel]]


class Loader:
    def __init__(self, live: Models, idle: Models) -> None:
        """`live` gives the loaded models, and `idle` those that may be unloaded to make room."""
        # Held around `load`, since each load is fitted to the memory that the last one left.
        self.turn = asyncio.Lock()
        self._live, self._idle = live, idle
        self._ending: set[asyncio.Task[None]] = set()

    async def check(self, recipe: Recipe) -> None:
        """Raise the faults that can be found while other engines still hold the memory."""
        _, load = await asyncio.to_thread(_read, recipe)
        await EngineClient.check(load)

    async def load(self, recipe: Recipe, notify: Notify, *, checked: bool = False) -> ServedModel:
        """Start an engine. Idle models are unloaded if this one would gain by it."""
        header, load = await asyncio.to_thread(_read, recipe)
        for model in self._idle():
            # A pull has replaced its file with another, so no request can reach it again.
            if model.stored.name == recipe.stored.name and not model.stored.stamp():
                self.end(model.engine)
        while True:
            await self.settled()
            idle = self._idle()
            load = structs.replace(load, others=_shares(self._live()), idle=_shares(idle))
            try:
                engine, loaded = await EngineClient.start(load, notify)
                break
            except NoRoom:
                if not idle:
                    raise
            if not checked:
                # A model that could never fit must not cost the others their engines.
                await EngineClient.check(load)
                checked = True
            if idle := self._idle():
                oldest = min(idle, key=_turn_to_go)
                notify(Notice(f"unloading {oldest.stored.name} to make room for {load.name}"))
                self.end(oldest.engine)
        try:
            model = ServedModel(recipe, header, engine, loaded)
            await model.probe()
        except BaseException:
            self.end(engine)
            raise
        if not header.template and not header.embeds:
            text = f"{load.name} has no chat template, so it gets ChatML; --template gives another"
            notify(Notice(text, warning=True))
        return model

    def end(self, engine: EngineClient) -> None:
        """Take an engine out of use now. It may go on saving its prompts for some seconds."""
        ending = engine.stop()
        self._ending.add(ending)
        ending.add_done_callback(self._ending.discard)

    async def settled(self) -> None:
        """Wait until every engine that was told to end has given its memory back."""
        while ending := [task for task in self._ending if not task.done()]:
            await asyncio.wait(ending)


def _shares(models: list[ServedModel]) -> tuple[Share, ...]:
    return tuple(share for model in models for share in model.shares)


def _turn_to_go(model: ServedModel) -> tuple[bool, float]:
    """The least recently used goes first, but not a small one, which frees little."""
    return sum(share.memory for share in model.shares) < SMALL_MODEL, model.engine.last_used


def _read(recipe: Recipe) -> tuple[Header, Load]:
    stored, options = recipe.stored, recipe.options
    header = read_header(stored.path)
    draft = str(library.find(options.draft).path) if options.draft else None
    projector = str(stored.projector) if stored.projector else None
    named = None if options.mmproj == projector else options.mmproj
    options = structs.replace(options, draft=draft, mmproj=named)
    head = str(stored.head) if stored.head else None
    return header, Load(stored.name, str(stored.path), options, recipe.least_ctx, head, projector)
