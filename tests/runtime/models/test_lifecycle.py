"""Seeded mixes of loads, reloads, failures, stops and stalled readers, on fake engines."""

import asyncio
import random
from contextlib import AsyncExitStack, suppress
from functools import cache
from itertools import pairwise

import pytest

from fireside.runtime.core.callers import OWNER
from fireside.runtime.core.errors import Busy, FiresideError, InvalidRequest, OutOfMemory
from fireside.runtime.core.requests import ChatRequest, Target
from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.generation.generate import generate
from fireside.runtime.ipc.jobs import Job
from fireside.runtime.models import backlog, engine_client, entry, loader, registry
from fireside.runtime.models.registry import Registry
from fireside.runtime.models.resolver import ResolvedTarget
from fireside.runtime.models.served import ServedModel
from fireside.runtime.models.spec import ModelSpec
from fireside.runtime.store import library
from fireside.runtime.store.header import read_header
from fireside.templates.reply import fold
from tests.runtime.models.fake_engine import CRASHES, DEFAULT_CTX, FAILS, TOO_LARGE, Machine
from tests.support.scripted import scripted_model

BAD_OPTIONS = [{"device": FAILS}, {"device": CRASHES}, {"ctx": TOO_LARGE}]
GOOD_OPTIONS = [{"threads": 2}, {"threads": 3}, {"ctx": 2 * DEFAULT_CTX}]
# What a model's first user gave it, and nobody else names.
FIRST_OPTIONS = {"parallel": 3, "ctx": DEFAULT_CTX + 7}
# The actions that may never cost another client its answer.
HARMLESS = "plain small_ctx reload preset bad_options disconnect stalled_reader long_request"
HARMLESS += " prefill"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return [library.find(str(scripted_model(folder / f"{name}.gguf", name))) for name in "abc"]


class Harness:
    def __init__(self, monkeypatch, seed=0, max_engines=3):
        self.rng = random.Random(seed)
        self.machine = Machine(self.rng, max_engines)
        self.registry = Registry()
        self.configured = LoadOptions()
        self.num_prefills_started = 0
        monkeypatch.setattr(registry, "QUIET_PERIOD_S", 0)
        monkeypatch.setattr(engine_client, "_spawn", self.machine.spawn)
        monkeypatch.setattr(entry, "RELOAD_TIMEOUT_S", 0.02)
        monkeypatch.setattr(loader, "read_header", cache(read_header))
        # With no threads, a seed gives the same order of events each time.
        monkeypatch.setattr(asyncio, "to_thread", self._without_thread)
        monkeypatch.setattr(ServedModel, "probe_template", lambda _: self.machine.pause())

    async def _without_thread(self, work, *arguments):
        await self.machine.pause()
        return work(*arguments)

    def resolve(self, model, ctx=None, adapter="", preset=None):
        spec = ModelSpec(model, None, self.configured, LoadOptions(**preset or {}), ctx or 0)
        return ResolvedTarget(spec, adapter=adapter)

    def start(self, model, max_tokens, choices=1, **target):
        request = ChatRequest(Target(model.name), [1], max_tokens=max_tokens)
        return generate(self.registry, self.resolve(model, **target), [request] * choices, OWNER)

    async def load(self, model, preset=None, **flags):
        resolved = self.resolve(model, preset=preset)
        await self.registry.load(resolved, LoadOptions(**flags), engine_client.ignore)

    async def ask(self, model, adapter="", preset=None, **flags):
        """Chat as a command does: after a `load` call if it has flags, and with a gap between."""
        if flags:
            await self.load(model, preset, **flags)
            await self.machine.pause(200)
        # The resolver leaves out the preset's values that the command has set.
        preset = {key: value for key, value in (preset or {}).items() if key not in flags}
        target = {"ctx": flags.get("ctx"), "adapter": adapter, "preset": preset}
        async with self.start(model, 3, **target) as [generation]:
            assert await text_of(generation) == "xxx"
            return generation.status

    async def prefill(self, model, **target):
        """Run a prefill-only job that never finishes."""

        async def work(served):
            self.num_prefills_started += 1
            with served.engine.run(Job(next(engine_client.task_ids), prefill_only=True)) as channel:
                while True:
                    await channel.get()

        with suppress(FiresideError):
            await self.registry.run_when_idle(self.resolve(model, **target), work)

    def adapter_files(self, model):
        """The adapters that the model's running engine was started with."""
        running = [each.load for each in self.machine.engines() if not each.is_closing()]
        [load] = [load for load in running if load.path == str(model.path)]
        return load.options.lora

    def run(self, work):
        """Run `work`, and check that nothing hangs and that no engine is leaked."""

        async def watched():
            async with asyncio.timeout(60):
                await work()
                await self.registry.unload_and_reset()
                assert not self.machine.engines()
                while self.machine.alive():
                    await asyncio.sleep(0)
            assert (self.registry.backlogs.size, self.registry.busy) == (0, False)
            assert not self.machine.fitted_too_early

        asyncio.run(watched())


async def text_of(generation):
    return fold([event async for event in generation]).message.text


async def run_clients(harness, models, actions, allowed_errors):
    """Run sixty clients of one action each. Valid requests may get only `allowed_errors`."""
    rng, unread, endless = harness.rng, AsyncExitStack(), AsyncExitStack()

    async def plain(model):
        assert (await harness.ask(model)).ctx >= DEFAULT_CTX

    async def small_ctx(model):
        assert (await harness.ask(model, ctx=16)).ctx == 16

    async def reload(model):
        try:
            # Its own device, since `edit` may have put a bad one in the defaults.
            await harness.ask(model, device="cpu", **rng.choice(GOOD_OPTIONS))
        except Busy as error:
            assert "cannot be reloaded" in error.message

    async def preset(model):
        try:
            await harness.ask(model, preset={"device": "cpu"} | rng.choice(GOOD_OPTIONS[:2]))
        except Busy as error:
            assert "cannot be reloaded" in error.message

    async def adapter(model):
        # Few names, so that callers often give one name to two files.
        name, file = rng.choice("abcdef"), rng.choice(["/one", "/two"])
        try:
            await harness.load(model, device="cpu", lora={name: file})
        except (Busy, InvalidRequest) as error:
            assert "cannot be reloaded" in error.cause or "another adapter" in error.cause
            return
        await harness.machine.pause(600)
        async with harness.start(model, 3, adapter=name) as [generation]:
            assert harness.adapter_files(model)[name] == file
            assert await text_of(generation) == "xxx"

    async def bad_options(model):
        with pytest.raises(FiresideError):
            await harness.ask(model, **rng.choice(BAD_OPTIONS))

    async def disconnect(model):
        leaving = asyncio.create_task(rng.choice([plain, reload, bad_options])(model))
        await harness.machine.pause(60)
        leaving.cancel()
        await asyncio.gather(leaving, return_exceptions=True)

    async def stalled_reader(model):
        await unread.enter_async_context(harness.start(model, 20, choices=2))

    async def long_request(model):
        async with harness.start(model, None):
            await harness.machine.pause(300)

    async def endless_request(model):
        await endless.enter_async_context(harness.start(model, None))

    async def prefill(model):
        unread.callback(asyncio.create_task(harness.prefill(model)).cancel)

    async def edit(model):
        harness.configured = rng.choice([LoadOptions(ram_cache=1), LoadOptions(device=FAILS)])
        await plain(model)

    async def stop(model):
        await harness.registry.unload_and_reset(rng.choice([model.path, None]))

    async def kill(model):
        for process in harness.machine.alive()[:1]:
            process.kill()

    known = [plain, small_ctx, reload, preset, adapter, bad_options, disconnect, stalled_reader]
    known += [long_request, endless_request, prefill, edit, stop, kill]

    async def client(action, model):
        try:
            await action(model)
        except allowed_errors:
            assert action is not stop

    by_name = {action.__name__: action for action in known}
    chosen = [by_name[name] for name in actions.split()]
    async with unread:
        async with endless, asyncio.TaskGroup() as clients:
            for _ in range(60):
                clients.create_task(client(rng.choice(chosen), rng.choice(models)))
                await harness.machine.pause(50)
        harness.configured = LoadOptions()
        while harness.registry.busy:
            await asyncio.sleep(0)
        # Stalled readers are still there, and hold up neither a reload nor an eviction.
        statuses = [await harness.ask(model, threads=5) for model in models]
        assert len(harness.machine.engines()) == len(harness.registry.status())
        return statuses


@pytest.mark.parametrize("seed", range(25))
def test_no_caller_fails_or_shrinks_the_request_of_another(monkeypatch, models, seed):
    max_engines = 2 + seed % 2
    harness = Harness(monkeypatch, seed, max_engines)
    # With too little memory for all, a model cannot load while the others are busy.
    actions = f"{HARMLESS} adapter edit" if max_engines == 3 else f"{HARMLESS} adapter"

    async def work():
        for model in models:
            await harness.ask(model, **FIRST_OPTIONS)
        for status in await run_clients(
            harness, models, actions, () if max_engines == 3 else OutOfMemory
        ):
            assert status.parallel == FIRST_OPTIONS["parallel"]
            assert status.ctx >= (FIRST_OPTIONS["ctx"] if max_engines == 3 else DEFAULT_CTX)

    harness.run(work)


@pytest.mark.parametrize("seed", range(25))
def test_amid_stops_and_deaths_every_request_ends_and_no_engine_is_left(monkeypatch, models, seed):
    harness = Harness(monkeypatch, seed, max_engines=1 + seed % 3)
    actions = f"{HARMLESS} endless_request edit stop kill"
    harness.run(lambda: run_clients(harness, models, actions, FiresideError))


def test_a_load_waits_for_the_memory_of_an_engine_that_is_still_saving(monkeypatch, models):
    harness = Harness(monkeypatch, max_engines=1)

    async def work():
        for previous, following in pairwise(models):
            await harness.ask(previous)
            await asyncio.gather(
                harness.registry.unload_and_reset(previous.path), harness.ask(following)
            )

    harness.run(work)


def test_a_prefill_loads_nothing_and_is_no_use_of_its_model(monkeypatch, models):
    harness = Harness(monkeypatch)

    async def work():
        await harness.prefill(models[0])
        assert not harness.machine.processes
        await harness.ask(models[0])
        await harness.prefill(models[0], ctx=2 * DEFAULT_CTX)
        await harness.prefill(models[0], adapter="missing")
        assert harness.num_prefills_started == 0
        engine = harness.registry.find(harness.resolve(models[0])).engine
        last_used = engine.last_used
        prefill = asyncio.create_task(harness.prefill(models[0]))
        while not engine.unfinished:
            await asyncio.sleep(0)
        await harness.registry.unload_idle()
        assert not harness.machine.engines()
        await prefill
        assert engine.last_used == last_used

    harness.run(work)


def test_a_prefill_yields_to_a_request_for_any_model_and_goes_on_after_it(monkeypatch, models):
    harness = Harness(monkeypatch)

    async def work():
        await harness.ask(models[0])
        engine = harness.registry.find(harness.resolve(models[0])).engine
        prefill = asyncio.create_task(harness.prefill(models[0]))
        for model in models[:2]:
            while not engine.unfinished:
                await asyncio.sleep(0)
            async with harness.start(model, None):
                await harness.machine.pause(300)
                assert all(channel.counts_as_use for channel in engine.unfinished.values())
        while not engine.unfinished:
            await asyncio.sleep(0)
        assert harness.num_prefills_started == 3
        prefill.cancel()
        while engine.unfinished:
            await asyncio.sleep(0)

    harness.run(work)


def test_a_reload_is_dropped_when_its_caller_leaves(monkeypatch, models):
    harness = Harness(monkeypatch)
    monkeypatch.setattr(entry, "RELOAD_TIMEOUT_S", 60)

    async def work():
        async with harness.start(models[0], None):
            engines = harness.machine.engines()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(harness.ask(models[0], threads=2), 0.05)
        while harness.registry.busy:
            await asyncio.sleep(0)
        assert harness.machine.engines() == engines

    harness.run(work)


def test_an_edit_of_the_config_waits_for_an_idle_moment_and_beats_earlier_flags(
    monkeypatch, models
):
    harness = Harness(monkeypatch)

    async def work():
        await harness.load(models[0], parallel=2, lora={"a": "/one"})
        async with harness.start(models[0], None):
            harness.configured = LoadOptions(parallel=8, lora={"b": "/two"})
            assert (await harness.ask(models[0])).parallel == 2
        status = await harness.ask(models[0])
        assert (status.parallel, sorted(status.adapters)) == (8, ["a", "b"])

    harness.run(work)


def test_a_flag_beats_the_config_and_its_own_preset_but_no_other_preset(monkeypatch, models):
    harness = Harness(monkeypatch)
    harness.configured = LoadOptions(parallel=8)

    async def work():
        assert (await harness.ask(models[0], parallel=2)).parallel == 2
        assert (await harness.ask(models[0], preset={"parallel": 5})).parallel == 5
        assert (await harness.ask(models[0], preset={"parallel": 5}, parallel=3)).parallel == 3
        assert (await harness.ask(models[0], preset={"parallel": 6})).parallel == 6
        assert (await harness.ask(models[0], preset={"parallel": 5}, parallel=5)).parallel == 5

    harness.run(work)


def test_only_presets_may_give_one_adapter_name_to_two_files(monkeypatch, models):
    harness = Harness(monkeypatch)
    one, two = {"lora": {"a": "/one"}}, {"lora": {"a": "/two"}}

    async def work():
        for preset in [two, one]:
            await harness.ask(models[0], "a", preset)
            assert harness.adapter_files(models[0]) == preset["lora"]
        with pytest.raises(InvalidRequest, match="another adapter"):
            await harness.load(models[0], **two)
        await harness.load(models[0], **one)
        with pytest.raises(InvalidRequest, match="another adapter"):
            await harness.ask(models[0], "a", two)
        assert harness.adapter_files(models[0]) == one["lora"]
        await harness.registry.unload_and_reset()
        await harness.ask(models[0], "a", **two)
        assert harness.adapter_files(models[0]) == two["lora"]

    harness.run(work)


def test_a_model_that_could_never_fit_unloads_nothing(monkeypatch, models):
    harness = Harness(monkeypatch)

    async def work():
        await harness.ask(models[0])
        engines = harness.machine.engines()
        with pytest.raises(OutOfMemory):
            await harness.ask(models[1], ctx=TOO_LARGE)
        assert harness.machine.engines() == engines

    harness.run(work)


def test_past_the_limit_on_unread_events_only_the_largest_backlog_is_dropped(monkeypatch, models):
    harness = Harness(monkeypatch)
    monkeypatch.setattr(backlog, "MAX_UNREAD_EVENTS", 100)

    async def work():
        async with (
            harness.start(models[0], 30) as [small],
            harness.start(models[0], 10**6) as [large],
        ):
            async with harness.start(models[0], 500) as [reader]:
                assert await text_of(reader) == "x" * 500
            assert not harness.registry.busy
            assert await text_of(small) == "x" * 30
            with pytest.raises(Busy, match="unread"):
                await text_of(large)

    harness.run(work)
