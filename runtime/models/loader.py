"""Starts and stops engines, so that each is fitted to memory that is really free."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from msgspec import structs

from fireside.runtime.core.errors import Busy, EngineError, OutOfMemory
from fireside.runtime.core.status import DeviceShare
from fireside.runtime.ipc.messages import Load
from fireside.runtime.ipc.plan import Plan
from fireside.runtime.models.engine_client import EngineClient, Notify
from fireside.runtime.models.engine_exit import LoadCrashed
from fireside.runtime.models.served import ServedModel
from fireside.runtime.models.spec import ModelSpec
from fireside.runtime.placement import speed_cache
from fireside.runtime.placement.explain import explain_unused_head
from fireside.runtime.placement.fit import SMALL_MODEL_BYTES
from fireside.runtime.placement.speed import competes_with_cpu
from fireside.runtime.store import library
from fireside.runtime.store.header import Header, read_header
from fireside.templates.events import Notice

ListModels = Callable[[], list[ServedModel]]


class Loader:
    def __init__(self, live: ListModels, idle: ListModels) -> None:
        """`live` lists the loaded models, and `idle` those that may be evicted."""
        # Held around `load`, since each load is fitted to the memory that the last one left.
        self.lock = asyncio.Lock()
        self._live, self._idle = live, idle
        self._stopping: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def lock_when_idle(self, model: ServedModel, timeout_s: float) -> AsyncIterator[None]:
        """Take the lock at a moment when `model` is idle. Until then, other loads go ahead."""
        deadline = asyncio.get_running_loop().time() + timeout_s
        while True:
            try:
                async with asyncio.timeout_at(deadline):
                    await model.engine.wait_idle()
            except TimeoutError:
                name = model.spec.name
                raise Busy(
                    f"{name} cannot be reloaded, since requests still use it after {timeout_s} s",
                    f"try again later, or end them with `fireside stop {name}`",
                ) from None
            async with self.lock:
                if not model.engine.busy:
                    yield
                    return

    async def check(self, spec: ModelSpec) -> None:
        """Raise the errors that can be found while other engines still hold the memory."""
        _, load = await asyncio.to_thread(_prepare, spec)
        await _check(load)

    async def load(self, spec: ModelSpec, notify: Notify, *, checked: bool = False) -> ServedModel:
        """Start an engine, evicting idle models if need be. `checked` says that `check` passed."""
        header, load = await asyncio.to_thread(_prepare, spec)
        await self._stop_replaced(spec.stored.name)
        head_error = None
        while True:
            await self.wait_stopped()
            idle = self._idle()
            load = structs.replace(load, others=_shares(self._live()), idle=_shares(idle))
            try:
                engine, loaded = await EngineClient.start(load, notify)
                break
            except LoadCrashed as error:
                load = _without_head(load, error)
                head_error = error
                continue
            except OutOfMemory:
                # Also raised if the model fits, but would get a better plan without the idle ones.
                if not idle:
                    raise
            if not checked:
                # A model that could never fit must not evict the others.
                await _check(load)
                checked = True
            if idle := self._idle():
                victim = min(idle, key=_eviction_order)
                notify(Notice(f"unloading {victim.spec.name} to make room for {spec.name}"))
                self.stop(victim.engine)
        if spec.awaits_kernels and not _gains_from_kernels(loaded.plan):
            spec = structs.replace(spec, awaits_kernels=False)
        try:
            model = ServedModel(spec, header, engine, loaded)
            await model.probe_template()
        except BaseException:
            self.stop(engine)
            raise
        if head_error:
            notify(explain_unused_head(EngineError(head_error.cause, private=head_error.private)))
        if not header.template and not header.embeds:
            text = f"{spec.name} has no chat template, so it gets ChatML; --template gives another"
            notify(Notice(text, warning=True))
        return model

    def stop(self, engine: EngineClient) -> None:
        """Take an engine out of use now. It may go on saving its prompts for some seconds."""
        task = engine.stop()
        self._stopping.add(task)
        task.add_done_callback(self._stopping.discard)

    async def wait_stopped(self) -> None:
        """Wait until every engine that was stopped has given its memory back."""
        while tasks := [task for task in self._stopping if not task.done()]:
            await asyncio.wait(tasks)

    async def _stop_replaced(self, name: str) -> None:
        """Stop a model whose file a pull has replaced, since no request can reach it again."""
        for model in self._idle():
            if model.stored.name == name:
                is_gone = await asyncio.to_thread(model.stored.stamp) is None
                if is_gone and model in self._idle():
                    self.stop(model.engine)


async def _check(load: Load) -> None:
    try:
        await EngineClient.check(load)
    except LoadCrashed as error:
        await EngineClient.check(_without_head(load, error))


def _without_head(load: Load, error: LoadCrashed) -> Load:
    """Leave out a draft head that the user did not name. If there is none, raise `error`."""
    # llama.cpp has no way to ask whether a head fits a model, and aborts on one that does not.
    if not load.head or load.options.draft:
        raise error
    return structs.replace(load, head=None)


def _gains_from_kernels(plan: Plan) -> bool:
    """Whether our CPU kernels are worth a reload. They pack no weights that are paged or on a GPU.

    With them, though, the CPU may beat an integrated GPU that has won a timing.
    """
    timed = [each.gpu for each in speed_cache.read().values() if each.gpu]
    won_timing = competes_with_cpu([gpu for gpu in timed if gpu.name in plan.devices])
    return not plan.paged and (not plan.devices or won_timing)


def _shares(models: list[ServedModel]) -> tuple[DeviceShare, ...]:
    return tuple(share for model in models for share in model.shares)


def _eviction_order(model: ServedModel) -> tuple[bool, float]:
    """The least recently used goes first, but small models go last, since they free little."""
    return sum(share.memory for share in model.shares) < SMALL_MODEL_BYTES, model.engine.last_used


def _prepare(spec: ModelSpec) -> tuple[Header, Load]:
    """Read the model's header and build the engine's first command. This reads the disk."""
    stored, options = spec.stored, spec.options
    header = read_header(stored.path)
    if options.draft:
        options = structs.replace(options, draft=str(library.find(options.draft).path))
    head = str(stored.head) if stored.head else None
    projector = str(stored.projector) if stored.projector else None
    return header, Load(spec.name, str(stored.path), options, spec.min_ctx, head, projector)
