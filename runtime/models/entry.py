"""One model's entry in the registry, and how its engine is loaded and reloaded.

- An entry has at most one load under way. It runs as a task of its own, so it outlives a caller
  that gives up. A reload is dropped if its callers leave before the old engine has been stopped.
- A reload is checked first, and then waits a bounded time for the model to be idle. Meanwhile the
  old engine serves every request that it can. If the new engine fails, the old one is restored.
"""

import asyncio
import logging
from typing import NamedTuple

from msgspec import structs

from fireside.runtime.core.errors import (
    Busy,
    EngineError,
    Failure,
    FiresideError,
    InvalidRequest,
    OutOfMemory,
)
from fireside.runtime.models.engine_client import Notify
from fireside.runtime.models.loader import Loader
from fireside.runtime.models.served import ServedModel
from fireside.runtime.models.spec import ModelSpec
from fireside.templates.events import Notice, Progress

# How long a reload waits for the model's running requests.
RELOAD_TIMEOUT_S = 30

log = logging.getLogger("fireside")


class PendingLoad(NamedTuple):
    spec: ModelSpec
    task: asyncio.Task[ServedModel]


class ModelEntry:
    def __init__(self, loader: Loader) -> None:
        # The last model that worked. It stays when its engine dies or is evicted, so that the next
        # engine inherits its options.
        self.model: ServedModel | None = None
        self.pending: PendingLoad | None = None
        # The progress callbacks of the requests that wait for the pending load.
        self.waiters: list[Notify] = []
        # The idle seconds after which the model is unloaded; None is never.
        self.keep_alive_s: float | None = None
        # The adapter files that `load` calls have named. A preset cannot reuse those names.
        self.pinned_adapters: dict[str, str] = {}
        # An edit on disk that could not be loaded, and is not tried again.
        self._rejected: ModelSpec | None = None
        self._loader = loader

    @property
    def live(self) -> ServedModel | None:
        """The model, if its engine is running."""
        return self.model if self.model and not self.model.engine.failure else None

    def next_spec(self, spec: ModelSpec) -> ModelSpec:
        """What an engine would be started from, for a request that needs `spec`."""
        return spec.inherit(self.model.spec) if self.model else spec

    def is_outdated(self, spec: ModelSpec) -> bool:
        """Whether the disk has changed since the model was loaded, in a way not yet rejected."""
        tried = [self.model.spec if self.model else None, self._rejected]
        return all(spec.changes_since(old) for old in tried if old)

    def start_load(self, spec: ModelSpec) -> PendingLoad:
        def finish(task: asyncio.Task[ServedModel]) -> None:
            self.pending = None
            # Fetched, or asyncio would log an error whose callers have all left.
            if not task.cancelled():
                task.exception()

        check_adapter_names(spec, self.pinned_adapters)
        task = asyncio.create_task(self._reload(self.live, spec) if self.live else self._load(spec))
        task.add_done_callback(finish)
        self.pending = PendingLoad(spec, task)
        return self.pending

    async def wait(self, load: PendingLoad, spec: ModelSpec, notify: Notify) -> ServedModel | None:
        """Wait for a load. Only the callers who asked for its spec get its model or its error."""
        notify(Progress("load", 0.0))
        self.waiters.append(notify)
        try:
            await asyncio.wait([load.task])
        finally:
            self.waiters.remove(notify)
        if load.spec != spec:
            return None
        if load.task.cancelled():
            raise EngineError(f"{spec.name} was stopped while it was loading", "try again")
        if isinstance(error := load.task.exception(), FiresideError):
            raise Failure.of(error).error()
        return load.task.result()

    async def _load(self, spec: ModelSpec) -> ServedModel:
        """Load a model that has no engine, with the options of its last one if they still work."""
        if self.model:
            self._loader.stop(self.model.engine)
        self._rejected = None
        inherited = self.next_spec(spec)
        async with self._loader.lock:
            try:
                self.model = await self._loader.load(inherited, self._broadcast)
            except FiresideError as error:
                # Memory may be short only for now, so then just the earlier context is given up.
                lost, fallback = "options", spec
                if isinstance(error, OutOfMemory):
                    lost, fallback = "context", structs.replace(inherited, min_ctx=spec.min_ctx)
                if fallback == inherited:
                    raise
                self.model = await self._loader.load(fallback, self._broadcast)
                self._warn(f"{spec.name} is loaded without its earlier {lost}: {error.message}")
                if fallback is spec:
                    self.pinned_adapters = {}
        return self.model

    async def _reload(self, old: ServedModel, spec: ModelSpec) -> ServedModel:
        """Reload `old`. If only an edit on disk asked for it, a failure returns the old model."""
        unmet = old.unmet_flags(spec)
        try:
            return await self._replace(old, spec, unmet)
        except Busy:
            # Nothing is wrong with the spec, so a later request may try it again.
            if unmet or not self.live:
                raise
            return self.live
        except FiresideError as error:
            if not self.live:
                raise
            if unmet:
                kept = f"{spec.name} stays loaded as it was, until `fireside stop`"
                error.hint = f"{error.hint}; {kept}" if error.hint else kept
                raise
            self._rejected = spec
            self._warn(f"{spec.name} stays as it was: {error.message}")
            return self.live

    async def _replace(self, old: ServedModel, spec: ModelSpec, unmet: list[str]) -> ServedModel:
        """Check the spec, wait for `old` to be idle, and swap the engines."""
        changes = spec.changes_since(old.spec)
        if not changes:
            # One caller's options must not shrink the context that the others have.
            spec = structs.replace(spec, min_ctx=max(spec.min_ctx, old.guaranteed_ctx))
        spec = spec.inherit(old.spec)
        await self._loader.check(spec)
        text = f"reloading {spec.name}"
        if unmet and old.engine.busy:
            text += f" once its running requests end, within {RELOAD_TIMEOUT_S} s"
        self._broadcast(Notice(f"{text}: {', '.join(unmet + changes)} changed"))
        async with self._loader.lock_when_idle(old, RELOAD_TIMEOUT_S if unmet else 0):
            if unmet and not self.waiters:
                raise Busy(f"nobody waits for the reload of {spec.name} any more")
            # A `load` call may have pinned an adapter during the wait.
            check_adapter_names(spec, self.pinned_adapters)
            self._loader.stop(old.engine)
            try:
                self.model = await self._loader.load(spec, self._broadcast, checked=True)
            except FiresideError:
                await self._restore(old)
                raise
        self._rejected = None
        return self.model

    async def _restore(self, old: ServedModel) -> None:
        """Load `old` again. If even that fails, the next request tries."""
        spec = structs.replace(old.spec, min_ctx=old.guaranteed_ctx)
        self._broadcast(Notice(f"the reload failed, so {spec.name} is loaded again as it was"))
        try:
            self.model = await self._loader.load(spec, self._broadcast, checked=True)
        except FiresideError as error:
            self._warn(f"{spec.name} could not be restored: {error.message}")

    def _warn(self, text: str) -> None:
        self._broadcast(Notice(text, warning=True))

    def _broadcast(self, event: Progress | Notice) -> None:
        if isinstance(event, Notice):
            log.log(logging.WARNING if event.warning else logging.INFO, "%s", event.text)
        for notify in self.waiters:
            notify(event)


def check_adapter_names(spec: ModelSpec, in_use: dict[str, str]) -> None:
    """Refuse to give an adapter's name to another file, since requests have only the name."""
    for name, file in (spec.overrides.lora or {}).items():
        if in_use.get(name, file) != file:
            raise InvalidRequest(
                f"{spec.name} already has another adapter of this name",
                f"choose another name, or unload a command's with `fireside stop {spec.name}`",
                private=name,
            )
