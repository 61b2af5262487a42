"""The loaded models, which all callers share: one entry for each model file.

- A model's load options come from the config, or from an explicit `load` call. A request adds only
  a limit on its context, and the name of a preset or an adapter.
- Options accumulate. They survive reloads, eviction and keep-alive expiry, until `fireside stop`.
- A model is busy while a request is being prepared for it or its engine has unfinished work. A
  reply that only waits to be read holds nothing.
- A model is unloaded once it has been idle for its keep-alive: the last one that a request gave
  since it was loaded, or else the server's.
- Low-priority work loads no model and keeps none busy. It runs only while all models are idle,
  since they share the processor.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path

from msgspec import structs

from fireside.runtime.core.errors import NotFound
from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.core.status import ModelStatus
from fireside.runtime.ipc.messages import DropCachedPrompts
from fireside.runtime.models.backlog import Backlogs
from fireside.runtime.models.engine_client import Notify, ignore
from fireside.runtime.models.entry import ModelEntry, check_adapter_names
from fireside.runtime.models.loader import Loader
from fireside.runtime.models.resolver import ResolvedTarget
from fireside.runtime.models.served import ServedModel
from fireside.runtime.models.spec import ModelSpec
from fireside.templates.events import Notice

EXPIRY_INTERVAL_S = 0.25
# Low-priority work that had to yield goes on after this long without a request. So it stays out of
# the short gaps between one client's requests.
QUIET_PERIOD_S = 1.0

log = logging.getLogger("fireside")


class Registry:
    def __init__(self, keep_alive_s: float | None = None) -> None:
        self.backlogs = Backlogs()
        self._default_keep_alive_s = keep_alive_s
        self._expiry_task: asyncio.Task[None] | None = None
        self._low_priority_tasks: set[asyncio.Task[None]] = set()
        self._loader = Loader(self._live, self._idle)
        self._entries: dict[Path, ModelEntry] = defaultdict(lambda: ModelEntry(self._loader))

    @contextlib.asynccontextmanager
    async def acquire(
        self, resolved: ResolvedTarget, notify: Notify = ignore
    ) -> AsyncIterator[ServedModel]:
        """Load the request's model if need be, and keep it busy for the block.

        Never wait for a client inside the block: that would hold up reloads and evictions.
        """
        model = await self._ensure_loaded(resolved.spec, resolved.adapter, notify)
        with model.engine.in_use():
            _require_adapter(model.spec, resolved.adapter)
            if resolved.keep_alive_s is not None:
                self._set_keep_alive(self._entries[model.stored.path], resolved.keep_alive_s)
            yield model

    async def load(
        self, resolved: ResolvedTarget, flags: LoadOptions, notify: Notify
    ) -> ModelStatus:
        """Load or reload a model with a command's flags, which beat its preset and the config."""
        if flags.disk_cache and not resolved.disk_cache:
            text = "the config or the server has turned the disk cache off, so it stays off"
            notify(Notice(f"--disk-cache only sets a size: {text}", warning=True))
        # As in a request, `ctx` is the caller's own limit.
        spec = structs.replace(resolved.spec, min_ctx=flags.ctx or resolved.spec.min_ctx)
        adapters = self._entries[spec.stored.path].next_spec(spec).adapters
        check_adapter_names(structs.replace(spec, overrides=flags), adapters)
        model = await self._ensure_loaded(spec.with_flags(flags), resolved.adapter, notify)
        self._entries[model.stored.path].pinned_adapters |= flags.lora or {}
        with model.engine.in_use():
            _require_adapter(model.spec, resolved.adapter)
            return model.status(spec.min_ctx)

    async def run_when_idle(
        self, resolved: ResolvedTarget, work: Callable[[ServedModel], Coroutine[None, None, None]]
    ) -> None:
        """Run low-priority work to its end, unless the model would have to be loaded for it.

        A request for any model cancels the work, which is later started again.
        """
        quiet_period_s = 0.0
        while model := self.find_ready(resolved):
            last_used = max(each.engine.last_used for each in self._live())
            if not self.busy and time.perf_counter() - last_used >= quiet_period_s:
                task = asyncio.create_task(work(model))
                self._low_priority_tasks.add(task)
                try:
                    await asyncio.wait([task])
                finally:
                    self._low_priority_tasks.remove(task)
                    task.cancel()
                if not task.cancelled():
                    task.result()
                    return
            quiet_period_s = QUIET_PERIOD_S
            await asyncio.sleep(QUIET_PERIOD_S / 4)

    async def _ensure_loaded(self, spec: ModelSpec, adapter: str, notify: Notify) -> ServedModel:
        """Return the running model if it suits the request. Else start a load, or wait for one."""
        for task in self._low_priority_tasks:
            task.cancel()
        while True:
            entry = self._entries[spec.stored.path]
            model = entry.live
            # An edit of the file or of config.toml is taken up only while the model is idle.
            is_due_for_reload = model and not model.engine.busy and entry.is_outdated(spec)
            if model and not model.unmet_flags(spec) and not is_due_for_reload:
                return model
            if not (load := entry.pending):
                _require_adapter(entry.next_spec(spec), adapter)
                load = entry.start_load(spec)
                if not model:
                    self._set_keep_alive(entry, self._default_keep_alive_s)
            model = await entry.wait(load, spec, notify)
            # An engine that died at once is returned too, so that the request gets its error.
            if model and not model.engine.stopped:
                return model

    def status(self) -> list[ModelStatus]:
        return [
            structs.replace(entry.live.status(), keep_alive=entry.keep_alive_s)
            for entry in self._entries.values()
            if entry.live
        ]

    def find(self, resolved: ResolvedTarget) -> ServedModel | None:
        """The model if it is loaded. Looking does not count as use."""
        entry = self._entries.get(resolved.stored.path)
        return entry.live if entry else None

    def find_ready(self, resolved: ResolvedTarget) -> ServedModel | None:
        """The model, if it would serve a request without being loaded or reloaded."""
        model, spec = self.find(resolved), resolved.spec
        if not model or model.unmet_flags(spec):
            return None
        if resolved.adapter and resolved.adapter not in model.spec.adapters:
            return None
        return None if self._entries[spec.stored.path].is_outdated(spec) else model

    def context(self, resolved: ResolvedTarget, default_ctx: int) -> int:
        """The context that a request would get. It loads nothing."""
        entry = self._entries[resolved.stored.path]
        # An unloaded model is likely to get what it got the last time.
        if entry.model and not entry.is_outdated(resolved.spec):
            return resolved.ctx or entry.model.plan.ctx
        spec = entry.next_spec(resolved.spec)
        return resolved.ctx or max(spec.options.ctx or default_ctx, spec.min_ctx)

    @property
    def busy(self) -> bool:
        is_loading = any(entry.pending or entry.waiters for entry in self._entries.values())
        return is_loading or any(model.engine.busy for model in self._live())

    def loaded(self) -> dict[Path, str]:
        """The names of the models that are loaded or loading, by their files."""
        specs = [entry.pending.spec for entry in self._entries.values() if entry.pending]
        specs += [model.spec for model in self._live()]
        return {spec.stored.path: spec.stored.name for spec in specs}

    def forget(self, chat_ids: set[str] | None) -> None:
        """Drop these chats' cached prompts, or all, from every engine."""
        for model in self._live():
            model.engine.send(DropCachedPrompts(chat_ids))

    async def unload_and_reset(self, path: Path | None = None) -> list[str]:
        """Stop one model or all, even while loading, and forget its options. Returns the names."""
        paths = [each for each in self._entries if path in (None, each)]
        names = [name for each, name in self.loaded().items() if each in paths]
        cancelled = []
        for entry in map(self._entries.pop, paths):
            if entry.pending:
                entry.pending.task.cancel()
                cancelled.append(entry.pending.task)
            if entry.model:
                self._loader.stop(entry.model.engine)
        if cancelled:
            await asyncio.wait(cancelled)
        await self._loader.wait_stopped()
        return names

    async def unload_idle(self) -> None:
        for model in self._idle():
            self._loader.stop(model.engine)
        await self._loader.wait_stopped()

    async def unload_when_idle(self, resolved: ResolvedTarget) -> None:
        """Unload a model without failing anyone: now, or else when its running requests end."""
        self._set_keep_alive(self._entries[resolved.stored.path], 0)
        self._unload_expired()
        await self._loader.wait_stopped()

    def _live(self) -> list[ServedModel]:
        return [entry.live for entry in self._entries.values() if entry.live]

    def _idle(self) -> list[ServedModel]:
        """The models that no request is using or about to use."""
        models = (e.live for e in self._entries.values() if not e.waiters and not e.pending)
        return [model for model in models if model and not model.engine.busy]

    def _set_keep_alive(self, entry: ModelEntry, seconds: float | None) -> None:
        entry.keep_alive_s = seconds if seconds is not None and 0 <= seconds < math.inf else None
        if not self._expiry_task or self._expiry_task.done():
            self._expiry_task = asyncio.create_task(self._expiry_loop())

    async def _expiry_loop(self) -> None:
        entries = self._entries.values()
        while any(e.keep_alive_s is not None and (e.live or e.pending) for e in entries):
            await asyncio.sleep(EXPIRY_INTERVAL_S)
            self._unload_expired()

    def _unload_expired(self) -> None:
        for model in self._idle():
            seconds = self._entries[model.stored.path].keep_alive_s
            if seconds is not None and time.perf_counter() - model.engine.last_used >= seconds:
                log.info("unloading %s after %g idle seconds", model.spec.name, seconds)
                self._loader.stop(model.engine)


def _require_adapter(spec: ModelSpec, adapter: str) -> None:
    if adapter and adapter not in spec.adapters:
        known = ", ".join(spec.adapters)
        hint = f"its adapters are {known}" if known else "load one with --lora NAME=FILE"
        raise NotFound(f"{spec.name} has no adapter of that name", hint)
