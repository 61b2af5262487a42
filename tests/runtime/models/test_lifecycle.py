"""Seeded crowds of loads, reloads, failures, stops and stalled readers, on fake engines."""

import asyncio
import random
from contextlib import AsyncExitStack
from functools import cache
from itertools import pairwise

import pytest

from fireside.runtime.core.callers import OWNER
from fireside.runtime.core.errors import Busy, FiresideError, InvalidRequest, NoRoom
from fireside.runtime.core.requests import ChatRequest, Target
from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.models import backlog, client, entry, loader
from fireside.runtime.models.generate import generate
from fireside.runtime.models.registry import Registry
from fireside.runtime.models.resolve import Resolved
from fireside.runtime.models.served import ServedModel
from fireside.runtime.models.spec import ModelSpec
from fireside.runtime.store import library
from fireside.runtime.store.header import read_header
from fireside.templates.reply import fold
from tests.runtime.models.fake_engine import CRASHES, FAILS, TOO_LARGE, USUAL_CTX, Machine
from tests.support.scripted import scripted_model

BAD = [{"device": FAILS}, {"device": CRASHES}, {"ctx": TOO_LARGE}]
GOOD = [{"threads": 2}, {"threads": 3}, {"ctx": 2 * USUAL_CTX}]
# What a model's first user gave it, and nobody else names.
FIRST = {"parallel": 3, "ctx": USUAL_CTX + 7}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return [library.find(str(scripted_model(folder / f"{name}.gguf", name))) for name in "abc"]


class World:
    def __init__(self, monkeypatch, seed=0, room=3):
        self.chance = random.Random(seed)
        self.machine = Machine(self.chance, room)
        self.registry = Registry()
        self.configured = LoadOptions()
        monkeypatch.setattr(client, "_spawn", self.machine.spawn)
        monkeypatch.setattr(entry, "RELOAD_TIMEOUT_S", 0.02)
        monkeypatch.setattr(loader, "read_header", cache(read_header))
        # With no threads, a seed gives the same order of events each time.
        monkeypatch.setattr(asyncio, "to_thread", self._without_thread)
        monkeypatch.setattr(ServedModel, "probe", lambda _: self.machine.pause())

    async def _without_thread(self, work, *arguments):
        await self.machine.pause()
        return work(*arguments)

    def resolve(self, model, ctx=None, adapter="", preset=None):
        spec = ModelSpec(model, None, self.configured, LoadOptions(**preset or {}), ctx or 0)
        return Resolved(spec, adapter=adapter)

    def start(self, model, max_tokens, choices=1, **target):
        request = ChatRequest(Target(model.name), [1], max_tokens=max_tokens)
        return generate(self.registry, self.resolve(model, **target), [request] * choices, OWNER)

    async def load(self, model, preset=None, **flags):
        resolved = self.resolve(model, preset=preset)
        await self.registry.load(resolved, LoadOptions(**flags), client.ignore)

    async def ask(self, model, adapter="", preset=None, **flags):
        """Chat as a command does: after a `load` call if it has flags, and with a gap between."""
        if flags:
            await self.load(model, preset, **flags)
            await self.machine.pause(200)
        target = {"ctx": flags.get("ctx"), "adapter": adapter, "preset": preset}
        async with self.start(model, 3, **target) as [generation]:
            assert await text_of(generation) == "xxx"
            return generation.status

    def adapter_files(self, model):
        """The adapters that the model's running engine was started with."""
        running = [each.load for each in self.machine.engines() if not each.is_closing()]
        [load] = [load for load in running if load.path == str(model.path)]
        return load.options.lora

    def run(self, work):
        """Nothing may wait for ever, and no engine may outlive the registry's knowledge of it."""

        async def watched():
            async with asyncio.timeout(60):
                await work()
                await self.registry.unload()
                assert not self.machine.engines()
                while self.machine.alive():
                    await asyncio.sleep(0)
            assert (self.registry.backlogs.size, self.registry.busy) == (0, False)
            assert not self.machine.fitted_too_early

        asyncio.run(watched())


async def text_of(generation):
    return fold([event async for event in generation]).message.text


async def crowd(world, models, acts, excused):
    """Sixty clients, each with one act. Only errors of the `excused` kinds may reach good ones."""
    chance, unread, endless = world.chance, AsyncExitStack(), AsyncExitStack()

    async def plain(model):
        assert (await world.ask(model)).ctx >= USUAL_CTX

    async def small(model):
        assert (await world.ask(model, ctx=16)).ctx == 16

    async def reload(model):
        try:
            # Its own device, since `edit` may have put a bad one in the defaults.
            await world.ask(model, device="cpu", **chance.choice(GOOD))
        except Busy as error:
            assert "cannot be reloaded" in error.message

    async def preset(model):
        try:
            await world.ask(model, preset={"device": "cpu"} | chance.choice(GOOD[:2]))
        except Busy as error:
            assert "cannot be reloaded" in error.message

    async def adapter(model):
        # Few names, so that callers often give one name to two files.
        name, file = chance.choice("abcdef"), chance.choice(["/one", "/two"])
        try:
            await world.load(model, device="cpu", lora={name: file})
        except (Busy, InvalidRequest) as error:
            assert "cannot be reloaded" in error.cause or "another adapter" in error.cause
            return
        await world.machine.pause(600)
        async with world.start(model, 3, adapter=name) as [generation]:
            assert world.adapter_files(model)[name] == file
            assert await text_of(generation) == "xxx"

    async def fail(model):
        with pytest.raises(FiresideError):
            await world.ask(model, **chance.choice(BAD))

    async def leave(model):
        leaving = asyncio.create_task(chance.choice([plain, reload, fail])(model))
        await world.machine.pause(60)
        leaving.cancel()
        await asyncio.gather(leaving, return_exceptions=True)

    async def stall(model):
        await unread.enter_async_context(world.start(model, 20, choices=2))

    async def hog(model):
        async with world.start(model, None):
            await world.machine.pause(300)

    async def squat(model):
        await endless.enter_async_context(world.start(model, None))

    async def edit(model):
        world.configured = chance.choice([LoadOptions(ram_cache=1), LoadOptions(device=FAILS)])
        await plain(model)

    async def stop(model):
        await world.registry.unload(chance.choice([model.path, None]))

    async def kill(model):
        for process in world.machine.alive()[:1]:
            process.kill()

    known = [plain, small, reload, preset, adapter, fail, leave, stall, hog, squat, edit]
    known += [stop, kill]

    async def client(act, model):
        try:
            await act(model)
        except excused:
            assert act is not stop

    chosen = [act for act in known if act.__name__ in acts.split()]
    async with unread:
        async with endless, asyncio.TaskGroup() as clients:
            for _ in range(60):
                clients.create_task(client(chance.choice(chosen), chance.choice(models)))
                await world.machine.pause(50)
        world.configured = LoadOptions()
        while world.registry.busy:
            await asyncio.sleep(0)
        # Stalled readers are still there, and hold up neither a reload nor making room.
        statuses = [await world.ask(model, threads=5) for model in models]
        assert len(world.machine.engines()) == len(world.registry.status())
        return statuses


@pytest.mark.parametrize("seed", range(25))
def test_no_client_and_no_failed_command_costs_others_an_answer_or_a_model(
    monkeypatch, models, seed
):
    room = 2 + seed % 2
    world = World(monkeypatch, seed, room)
    # With too little room for all, a model cannot load while the others are busy.
    acts = "plain small reload preset adapter fail leave stall hog" + (" edit" if room == 3 else "")

    async def work():
        for model in models:
            await world.ask(model, **FIRST)
        for status in await crowd(world, models, acts, () if room == 3 else NoRoom):
            assert status.parallel == FIRST["parallel"]
            assert status.ctx >= (FIRST["ctx"] if room == 3 else USUAL_CTX)

    world.run(work)


@pytest.mark.parametrize("seed", range(25))
def test_amid_stops_and_deaths_every_request_ends_and_no_engine_is_left(monkeypatch, models, seed):
    world = World(monkeypatch, seed, room=1 + seed % 3)
    acts = "plain small reload preset fail leave stall hog squat edit stop kill"
    world.run(lambda: crowd(world, models, acts, FiresideError))


def test_a_load_waits_for_the_memory_of_an_engine_that_is_still_saving(monkeypatch, models):
    world = World(monkeypatch, room=1)

    async def work():
        for gone, wanted in pairwise(models):
            await world.ask(gone)
            await asyncio.gather(world.registry.unload(gone.path), world.ask(wanted))

    world.run(work)


def test_a_reload_is_dropped_when_its_caller_leaves(monkeypatch, models):
    world = World(monkeypatch)
    monkeypatch.setattr(entry, "RELOAD_TIMEOUT_S", 60)

    async def work():
        async with world.start(models[0], None):
            engines = world.machine.engines()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(world.ask(models[0], threads=2), 0.05)
        while world.registry.busy:
            await asyncio.sleep(0)
        assert world.machine.engines() == engines

    world.run(work)


def test_an_edit_of_the_config_waits_for_an_idle_moment_and_beats_earlier_flags(
    monkeypatch, models
):
    world = World(monkeypatch)

    async def work():
        await world.load(models[0], parallel=2, lora={"a": "/one"})
        async with world.start(models[0], None):
            world.configured = LoadOptions(parallel=8, lora={"b": "/two"})
            assert (await world.ask(models[0])).parallel == 2
        status = await world.ask(models[0])
        assert (status.parallel, sorted(status.adapters)) == (8, ["a", "b"])

    world.run(work)


def test_a_flag_beats_the_config_and_its_own_preset_but_no_other_preset(monkeypatch, models):
    world = World(monkeypatch)
    world.configured = LoadOptions(parallel=8)

    async def work():
        assert (await world.ask(models[0], parallel=2)).parallel == 2
        assert (await world.ask(models[0], preset={"parallel": 5})).parallel == 5
        assert (await world.ask(models[0], preset={"parallel": 5}, parallel=3)).parallel == 3
        assert (await world.ask(models[0], preset={"parallel": 6})).parallel == 6
        assert (await world.ask(models[0], preset={"parallel": 5}, parallel=5)).parallel == 5

    world.run(work)


def test_only_presets_may_give_one_adapter_name_to_two_files(monkeypatch, models):
    world = World(monkeypatch)
    one, two = {"lora": {"a": "/one"}}, {"lora": {"a": "/two"}}

    async def work():
        for preset in [two, one]:
            await world.ask(models[0], "a", preset)
            assert world.adapter_files(models[0]) == preset["lora"]
        with pytest.raises(InvalidRequest, match="another adapter"):
            await world.load(models[0], **two)
        await world.load(models[0], **one)
        with pytest.raises(InvalidRequest, match="another adapter"):
            await world.ask(models[0], "a", two)
        assert world.adapter_files(models[0]) == one["lora"]
        await world.registry.unload()
        await world.ask(models[0], "a", **two)
        assert world.adapter_files(models[0]) == two["lora"]

    world.run(work)


def test_a_model_that_could_never_fit_unloads_nothing(monkeypatch, models):
    world = World(monkeypatch)

    async def work():
        await world.ask(models[0])
        engines = world.machine.engines()
        with pytest.raises(NoRoom):
            await world.ask(models[1], ctx=TOO_LARGE)
        assert world.machine.engines() == engines

    world.run(work)


def test_past_the_bound_on_unread_events_only_the_largest_backlog_is_dropped(monkeypatch, models):
    world = World(monkeypatch)
    monkeypatch.setattr(backlog, "MAX_UNREAD", 100)

    async def work():
        async with world.start(models[0], 30) as [small], world.start(models[0], 10**6) as [large]:
            async with world.start(models[0], 500) as [reader]:
                assert await text_of(reader) == "x" * 500
            assert not world.registry.busy
            assert await text_of(small) == "x" * 30
            with pytest.raises(Busy, match="unread"):
                await text_of(large)

    world.run(work)
