"""The loaded models: lending one to a request, and loading, reloading and unloading it.

The rules:

- A model is busy while a request is being prepared for it or its engine has unfinished work. A
  reply that only waits to be read holds nothing.
- A model has at most one change under way. That is a task of its own, so a load outlives a
  caller that gives up. A reload is dropped if its callers leave before the old engine has ended.
- A reload is checked first, and then waits a bounded time for the model to be idle. Meanwhile the
  old engine serves everyone whom it suits. If the new engine then fails, the old one is restored.
- A change's error goes only to the requests that asked for that change.
- A model is unloaded once it has been idle for its keep-alive: the last one that a request gave
  since it was loaded, or else the server's.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from fireside.runtime.core.errors import Busy, EngineError, Failure, FiresideError, NoRoom, NotFound
from fireside.runtime.core.status import ModelStatus
from fireside.runtime.ipc.messages import Forget
from fireside.runtime.models.backlog import Backlogs
from fireside.runtime.models.client import Notify, ignore
from fireside.runtime.models.loader import Loader
from fireside.runtime.models.recipe import Recipe
from fireside.runtime.models.resolve import Resolved
from fireside.runtime.models.served import ServedModel
from fireside.templates.events import Notice, Progress

# How long a reload waits for the model's running requests.
RELOAD_SECONDS = 30
# How often the models that have a keep-alive are looked at.
SWEEP_SECONDS = 0.25

log = logging.getLogger("fireside")


class Change(NamedTuple):
    """A load or a reload under way."""

    wanted: Recipe
    task: asyncio.Task[ServedModel]


@dataclass
class Berth:
    """The registry's place for one model file."""

    # The last model that worked. It stays when its engine dies or is unloaded to make room, so
    # that the next engine gets the same options.
    model: ServedModel | None = None
    change: Change | None = None
    # The requests that wait for a change.
    waiting: list[Notify] = field(default_factory=list)
    # An edit on disk that could not be loaded, and is not tried again.
    refused: Recipe | None = None
    # The idle seconds after which the model is unloaded; None is never.
    keep_alive: float | None = None

    @property
    def live(self) -> ServedModel | None:
        return self.model if self.model and not self.model.engine.failure else None

    def recipe_for(self, wanted: Recipe) -> Recipe:
        return wanted.over(self.model.recipe) if self.model else wanted

    def is_outdated(self, wanted: Recipe) -> bool:
        """Whether the disk has changed since the model was loaded, in a way not yet refused."""
        tried = [self.model.recipe if self.model else None, self.refused]
        return all(wanted.outdates(recipe) for recipe in tried if recipe)

    def tell(self, event: Progress | Notice) -> None:
        if isinstance(event, Notice):
            log.log(logging.WARNING if event.warning else logging.INFO, "%s", event.text)
        for notify in self.waiting:
            notify(event)


class Registry:
    def __init__(self, keep_alive: float | None = None) -> None:
        self.backlogs = Backlogs()
        self._keep_alive = keep_alive
        self._sweeper: asyncio.Task[None] | None = None
        self._berths: dict[Path, Berth] = {}
        self._loader = Loader(self._live, self._idle)

    @contextlib.asynccontextmanager
    async def hold(self, resolved: Resolved, notify: Notify = ignore) -> AsyncIterator[ServedModel]:
        """A model that suits the request. Never wait for a client inside the block."""
        model = await self._suitable(resolved, notify)
        with model.engine.held():
            _require_adapter(model.recipe, resolved.adapter)
            if resolved.keep_alive is not None:
                self._keep(self._berths[model.stored.path], resolved.keep_alive)
            yield model

    async def release(self, resolved: Resolved) -> None:
        """Unload a model without failing anyone: now, or else when its running requests end."""
        if berth := self._berths.get(resolved.stored.path):
            self._keep(berth, 0)
            self._end_expired()
            await self._loader.settled()

    def status(self) -> list[ModelStatus]:
        return [
            structs.replace(berth.live.status(), keep_alive=berth.keep_alive)
            for berth in self._berths.values()
            if berth.live
        ]

    def find(self, resolved: Resolved) -> ServedModel | None:
        """The model if it is loaded. Looking does not count as use."""
        berth = self._berths.get(resolved.stored.path)
        return berth.live if berth else None

    def context(self, resolved: Resolved, usual: int) -> int:
        """The context that a request would get, given the `usual` one for its model."""
        berth = self._berths.get(resolved.stored.path) or Berth()
        wanted = resolved.recipe
        # An unloaded model is likely to get what it got the last time.
        if berth.model and not berth.is_outdated(wanted):
            return resolved.ctx or berth.model.plan.ctx
        recipe = berth.recipe_for(wanted)
        return resolved.ctx or max(recipe.options.ctx or usual, recipe.least_ctx)

    @property
    def busy(self) -> bool:
        changing = any(berth.change for berth in self._berths.values())
        return changing or any(model.engine.busy for model in self._live())

    def loaded(self) -> dict[Path, str]:
        """The names of the models that are loaded or loading, by their files."""
        names = {model.stored.path: model.stored.name for model in self._live()}
        loading = {path: berth.change for path, berth in self._berths.items() if berth.change}
        return {path: change.wanted.stored.name for path, change in loading.items()} | names

    async def unload(self, path: Path | None = None) -> list[str]:
        """End one model's engine or its load, or all, and forget its options. Returns the names."""
        paths = [each for each in self._berths if path in (None, each)]
        names = [name for each, name in self.loaded().items() if each in paths]
        cancelled = []
        for berth in map(self._berths.pop, paths):
            if berth.change:
                berth.change.task.cancel()
                cancelled.append(berth.change.task)
            if berth.model:
                self._loader.end(berth.model.engine)
        if cancelled:
            await asyncio.wait(cancelled)
        await self._loader.settled()
        return names

    async def unload_idle(self) -> None:
        for model in self._idle():
            self._loader.end(model.engine)
        await self._loader.settled()

    def forget(self, chat_ids: set[str] | None) -> None:
        for model in self._live():
            model.engine.send(Forget(chat_ids))

    def _live(self) -> list[ServedModel]:
        return [berth.live for berth in self._berths.values() if berth.live]

    def _idle(self) -> list[ServedModel]:
        """The models that no request is using or about to use."""
        unwanted = (b.live for b in self._berths.values() if not b.waiting and not b.change)
        return [model for model in unwanted if model and not model.engine.busy]

    def _keep(self, berth: Berth, seconds: float | None) -> None:
        berth.keep_alive = seconds if seconds is not None and 0 <= seconds < math.inf else None
        if berth.keep_alive is not None and (not self._sweeper or self._sweeper.done()):
            self._sweeper = asyncio.create_task(self._sweep())

    async def _sweep(self) -> None:
        while any(b.keep_alive is not None and (b.live or b.change) for b in self._berths.values()):
            await asyncio.sleep(SWEEP_SECONDS)
            self._end_expired()

    def _end_expired(self) -> None:
        for model in self._idle():
            seconds = self._berths[model.stored.path].keep_alive
            if seconds is not None and time.monotonic() - model.engine.last_used >= seconds:
                log.info("unloading %s after %g idle seconds", model.stored.name, seconds)
                self._loader.end(model.engine)

    async def _suitable(self, resolved: Resolved, notify: Notify) -> ServedModel:
        wanted = resolved.recipe
        has_tried = False
        while True:
            berth = self._berths.setdefault(wanted.stored.path, Berth())
            model = berth.live
            # An edit of the file or of config.toml is taken up only while the model is idle.
            as_it_is = has_tried or not berth.is_outdated(wanted)
            if model and not model.lacks(wanted) and (as_it_is or model.engine.busy):
                return model
            if not berth.change:
                _require_adapter(berth.recipe_for(wanted), resolved.adapter)
            change = berth.change or self._begin(berth, wanted)
            notify(Progress("load", 0.0))
            berth.waiting.append(notify)
            try:
                await asyncio.wait([change.task])
            finally:
                berth.waiting.remove(notify)
            if change.wanted != wanted:
                continue
            has_tried = True
            if change.task.cancelled():
                name = wanted.stored.name
                raise EngineError(f"{name} was stopped while it was loading", "try again")
            if error := change.task.exception():
                # A request that the old engine suits is not failed by a reload.
                if not (berth.live and not berth.live.lacks(wanted)):
                    raise Failure.of(error).error() if isinstance(error, FiresideError) else error
            elif self._is_current(berth, change.task.result()):
                return change.task.result()

    def _is_current(self, berth: Berth, model: ServedModel) -> bool:
        """Whether a fresh model is still the one to use. If it died at once, its error says why."""
        listed = self._berths.get(model.stored.path) is berth
        return listed and berth.model is model and not model.engine.stopped

    def _begin(self, berth: Berth, wanted: Recipe) -> Change:
        def finish(task: asyncio.Task[ServedModel]) -> None:
            berth.change = None
            # Fetched, or asyncio would log an error whose callers have all left.
            if not task.cancelled():
                task.exception()

        old = berth.live
        work = self._reload(berth, old, wanted) if old else self._load(berth, wanted)
        berth.change = Change(wanted, asyncio.create_task(work))
        berth.change.task.add_done_callback(finish)
        if not old:
            self._keep(berth, self._keep_alive)
        return berth.change

    async def _load(self, berth: Berth, wanted: Recipe) -> ServedModel:
        """Load a model that has no engine, with the options of its last one if they still work."""
        if berth.model:
            self._loader.end(berth.model.engine)
        recipe = berth.recipe_for(wanted)
        async with self._loader.turn:
            try:
                berth.model = await self._loader.load(recipe, berth.tell)
            except FiresideError as error:
                # Memory may be short only for now, so then it keeps its adapters and the like.
                is_short = isinstance(error, NoRoom)
                less = structs.replace(recipe, least_ctx=wanted.least_ctx) if is_short else wanted
                if less == recipe:
                    raise
                berth.model = await self._loader.load(less, berth.tell)
                lost = "context" if is_short else "options"
                text = f"{wanted.stored.name} is loaded without its earlier {lost}: {error.message}"
                berth.tell(Notice(text, warning=True))
        return berth.model

    async def _reload(self, berth: Berth, old: ServedModel, wanted: Recipe) -> ServedModel:
        name, needed, edits = wanted.stored.name, old.lacks(wanted), wanted.outdates(old.recipe)
        recipe = wanted.over(old.recipe)
        if not edits:
            # One caller's options must not shrink the context that the others have.
            recipe = structs.replace(recipe, least_ctx=max(recipe.least_ctx, old.promised_ctx))
        try:
            await self._loader.check(recipe)
            wait = f" once its running requests end, within {RELOAD_SECONDS} s"
            when = wait if needed and old.engine.busy else ""
            berth.tell(Notice(f"reloading {name}{when}: {', '.join(needed + edits)} changed"))
            async with self._turn_when_idle(old, RELOAD_SECONDS if needed else 0):
                if needed and not berth.waiting:
                    raise Busy(f"nobody waits for the reload of {name} any more")
                self._loader.end(old.engine)
                try:
                    berth.model = await self._loader.load(recipe, berth.tell, checked=True)
                except FiresideError:
                    await self._restore(berth, old)
                    raise
        except Busy:
            # Nothing is wrong with the options, so they may be tried again.
            raise
        except FiresideError as error:
            if not berth.live:
                raise
            if not needed:
                berth.refused = wanted
                berth.tell(Notice(f"{name} stays as it was: {error}", warning=True))
            kept = f"{name} stays loaded as it was, until `fireside stop`"
            error.hint = f"{error.hint}; {kept}" if error.hint else kept
            raise
        berth.refused = None
        return berth.model

    @contextlib.asynccontextmanager
    async def _turn_when_idle(self, model: ServedModel, seconds: float) -> AsyncIterator[None]:
        """The loader's turn, at a moment when `model` is idle. Other loads do not wait for that."""
        deadline = asyncio.get_running_loop().time() + seconds
        while True:
            try:
                async with asyncio.timeout_at(deadline):
                    await model.engine.until_idle()
            except TimeoutError:
                name = model.stored.name
                raise Busy(
                    f"{name} cannot be reloaded, since requests still use it after {seconds} s",
                    f"try again later, or end them with `fireside stop {name}`",
                ) from None
            async with self._loader.turn:
                if not model.engine.busy:
                    yield
                    return

    async def _restore(self, berth: Berth, old: ServedModel) -> None:
        """Load `old` again. If even that fails, the next request tries."""
        berth.tell(Notice(f"the reload failed, so {old.stored.name} is loaded again as it was"))
        recipe = structs.replace(old.recipe, least_ctx=old.promised_ctx)
        try:
            berth.model = await self._loader.load(recipe, berth.tell, checked=True)
        except FiresideError as error:
            berth.tell(Notice(f"{old.stored.name} could not be restored: {error}", warning=True))


def _require_adapter(recipe: Recipe, adapter: str) -> None:
    known = recipe.options.lora or {}
    if adapter and adapter not in known:
        raise NotFound(
            f"{recipe.stored.name} has no adapter named {adapter!r}",
            f"its adapters are {', '.join(known)}" if known else "load one with --lora NAME=FILE",
        )
