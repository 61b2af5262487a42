"""Loading, reloading and losing engines; adapters and draft models."""

import asyncio

import numpy as np
import pytest
from gguf import GGUFReader, GGUFWriter

from fireside.runtime.core import system
from fireside.runtime.core.errors import (
    Busy,
    ContextOverflow,
    EngineError,
    FiresideError,
    InvalidRequest,
    NotFound,
    OutOfMemory,
)
from fireside.runtime.engine.cache import disk
from fireside.runtime.models import entry
from fireside.runtime.models.engine_client import EngineClient
from fireside.templates.events import Done
from fireside.templates.reply import fold
from fireside.templates.sandbox import limits
from tests.support.random_models import random_model
from tests.support.scripted import CHATML, scripted_model
from tests.support.session import request


def adapter(path, model, piece):
    """A LoRA adapter that makes a scripted model begin its reply with `piece`."""
    reader = GGUFReader(model)
    tokens = reader.fields["tokenizer.ggml.tokens"].contents()
    down = np.zeros((1, reader.fields["llama.embedding_length"].contents()), np.float32)
    up = np.zeros((len(tokens), 1), np.float32)
    down[0, 0], up[tokens.index(piece), 0] = 1, 500
    writer = GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 1)
    writer.add_tensor("output.weight.lora_a", down)
    writer.add_tensor("output.weight.lora_b", up)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def loaded(session):
    return [(status.ctx, status.parallel, status.adapters) for status in session.registry.status()]


def test_an_option_left_out_accepts_what_is_loaded_and_a_conflict_reloads(session, tmp_path):
    model = scripted_model(tmp_path / "m.gguf", "Seven")
    session.ask(model, load={"ctx": 5000, "parallel": 2})
    engines = session.engines()
    session.ask(model)
    session.ask(model, load={"ctx": 5000})
    assert session.engines() == engines
    session.ask(model, load={"ctx": 6000})
    assert any("reloading" in text and "--ctx" in text for text in session.notices)
    assert loaded(session) == [(6000, 2, [])]
    assert len(session.engines()) == 1


def test_a_small_ctx_limits_its_own_call_even_if_that_loads_the_model(session, tmp_path):
    model = scripted_model(tmp_path / "m.gguf", ["on", "on"])
    usage = session.ask(model, load={"ctx": 512}).done.usage
    assert usage.prompt_tokens + usage.completion_tokens == 512
    engines = session.engines()
    with pytest.raises(ContextOverflow, match=r"room for 512.*--ctx 1024"):
        session.ask(model, "x" * 631, load={"ctx": 512})
    assert session.ask(model, "x" * 631, max_tokens=1).message.text == "on"
    assert session.engines() == engines
    session.ask(model, max_tokens=1, load={"ctx": 512, "parallel": 2})
    assert loaded(session) == [(4096, 2, [])]


def test_a_failed_reload_leaves_the_model_as_it_was(session, tmp_path):
    model = scripted_model(tmp_path / "m.gguf", {"": ["Hello"], "Arr": ["!"]})
    good = {"Arr": adapter(tmp_path / "arr.gguf", model, "Arr")}
    session.ask(model, load={"ctx": 7777, "parallel": 3, "lora": good})
    junk, unrelated = tmp_path / "junk", str(random_model(tmp_path / "r.gguf", "llama"))
    junk.write_text("not a model")
    engines = session.engines()
    for load in [{"mmproj": str(junk)}, {"draft": "absent"}, {"ctx": 2**30}, {"device": "CUDA7"}]:
        with pytest.raises(FiresideError, match="stays loaded as it was"):
            session.ask(model, load=load)
        assert session.engines() == engines

    async def meanwhile(load):
        failing = asyncio.create_task(session.load(model, **load))
        texts = set()
        while not failing.done():
            texts.add((await session.reply(request(f"{model}+Arr"))).message.text)
            await asyncio.sleep(0.05)
        return texts, failing.exception()

    # These show only once the old engine is gone.
    for load in [{"lora": {"other": unrelated}}, {"draft": unrelated}]:
        texts, error = session.run(meanwhile(load))
        assert (texts, "stays loaded as it was" in str(error)) == ({"Arr!"}, True)
        assert loaded(session) == [(7777, 3, ["Arr"])]
    assert len(session.engines()) == 1


def test_a_reload_waits_a_bounded_time_for_work_and_not_at_all_for_a_reader(
    session, tmp_path, monkeypatch
):
    model = scripted_model(tmp_path / "m.gguf", ["on", "on"], context=2**18)

    async def beside_work():
        async with session.generate(request(model, ctx=2**18)):
            await session.load(model, parallel=2)

    async def beside_a_reader():
        stopped = request(model, stop=["onon"])
        async with session.generate(request(model, max_tokens=300), stopped) as unread:
            assert (await session.load(model, parallel=2)).parallel == 2
            return [fold([event async for event in each]).message.text for each in unread]

    with monkeypatch.context() as patch, pytest.raises(Busy, match="fireside stop"):
        patch.setattr(entry, "RELOAD_TIMEOUT_S", 0.2)
        session.run(beside_work())
    assert any("once its running requests end, within" in text for text in session.notices)
    assert session.run(beside_a_reader()) == ["on" * 300, ""]
    assert loaded(session) == [(2**18, 2, [])]


def test_edits_of_the_config_reach_a_loaded_model_and_a_bad_one_is_survived(
    session, home, tmp_path
):
    model = scripted_model(tmp_path / "m.gguf", "Seven")
    session.ask(model, load={"parallel": 2})
    engines = session.engines()
    (home / "config.toml").write_text("threads = 1\ndisk_cache = 0\n")
    session.ask(model, "a" * 1400)
    assert session.engines() == engines
    session.ask(model, "c" * 1400, load={"disk_cache": 1})
    assert any("the disk cache off, so it stays off" in text for text in session.notices)
    (home / "config.toml").write_text("threads = 1\nparallel = 3\ndisk_cache = 1e-6\n")
    session.ask(model, "b" * 1400)
    assert loaded(session) == [(4096, 3, [])]
    (home / "config.toml").write_text('threads = 1\ndevice = "CUDA7"\n')
    assert [session.ask(model, load={"ctx": n}).message.text for n in (99, 98)] == ["Seven"] * 2
    assert sum("stays as it was" in text for text in session.notices) == 1
    session.run(session.registry.unload_and_reset())
    assert disk.usage()[0] == 0


@pytest.mark.parametrize("by_name", [False, True])
def test_a_stop_during_a_load_ends_it_with_a_plain_error(session, tmp_path, by_name):
    model = scripted_model(tmp_path / "m.gguf", "Seven")

    async def stop():
        client = asyncio.create_task(session.reply(request(model)))
        while not session.engines():
            await asyncio.sleep(0)
        assert await session.registry.unload_and_reset(model if by_name else None) == [str(model)]
        await client

    with pytest.raises(EngineError, match="stopped while it was loading"):
        session.run(stop())
    assert not session.engines()
    assert session.ask(model).message.text == "Seven"


def test_a_killed_engine_fails_its_stream_and_the_next_request_starts_another(session, tmp_path):
    model = scripted_model(tmp_path / "m.gguf", ["on", "on"], context=100_000)

    async def kill_mid_reply():
        async with session.generate(request(model, ctx=90_000)) as [generation]:
            await anext(aiter(generation))
            session.engines()[0].kill()
            async for event in generation:
                assert not isinstance(event, Done)

    with pytest.raises(EngineError, match="stopped" if system.IS_WINDOWS else "killed"):
        session.run(kill_mid_reply())
    assert session.ask(model, max_tokens=2).message.text == "onon"
    assert session.registry.status()[0].ctx == 90_000


def test_a_load_outlives_a_client_that_gives_up(session, tmp_path):
    model = scripted_model(tmp_path / "m.gguf", "Seven")

    async def give_up():
        client = asyncio.create_task(session.reply(request(model)))
        while not session.engines():
            await asyncio.sleep(0.01)
        client.cancel()
        return session.engines()

    engines = session.run(give_up())
    assert session.ask(model).message.text == "Seven"
    assert session.engines() == engines


def test_the_least_recently_used_model_is_evicted(session, tmp_path, monkeypatch):
    models = [scripted_model(tmp_path / f"{name}.gguf", name) for name in "abc"]
    start = EngineClient.start

    async def start_at_most_two(load, notify):
        if len(session.engines()) == 2:
            raise OutOfMemory("no room")
        return await start(load, notify)

    monkeypatch.setattr(EngineClient, "start", start_at_most_two)
    assert [session.ask(models[index]).message.text for index in (0, 1, 0, 2)] == list("abac")
    assert [status.name for status in session.registry.status()] == [str(models[0]), str(models[2])]
    assert any("to make room" in text for text in session.notices)


def test_a_slow_template_is_stopped_and_holds_up_no_other_model(session, tmp_path, monkeypatch):
    loops = "{% for i in range(100000) %}" * 3 + "{% endfor %}" * 3
    source = f"{{% if messages[0].content == 'Spin' %}}{loops}{{% endif %}}{CHATML}"
    slow, quick = (scripted_model(tmp_path / f"{name}.gguf", name, source) for name in "sq")
    assert [session.ask(model).message.text for model in (slow, quick)] == ["s", "q"]
    monkeypatch.setattr(limits, "MAX_SECONDS", 0.3)

    async def flood():
        spinning = [asyncio.create_task(session.reply(request(slow, "Spin"))) for _ in range(100)]
        await asyncio.wait(spinning, return_when=asyncio.FIRST_COMPLETED)
        await session.reply(request(quick))
        waiting = sum(task.cancel() for task in spinning)
        return waiting, await asyncio.gather(*spinning, return_exceptions=True)

    waiting, outcomes = session.run(flood())
    assert waiting > 50
    assert any("was stopped: it ran for more" in str(outcome) for outcome in outcomes)


def test_a_model_without_a_template_gets_chatml_and_a_warning(session, tmp_path):
    assert session.ask(scripted_model(tmp_path / "m.gguf", "Seven", None)).message.text == "Seven"
    assert any("ChatML" in text for text in session.notices)


def test_requests_pick_adapters_by_name_and_share_no_state(session, tmp_path):
    model = scripted_model(tmp_path / "m.gguf", {"": ["Hello"], "Arr": ["!"], "Oui": ["."]})
    files = {name: adapter(tmp_path / f"{name}.gguf", model, name) for name in ["Arr", "Oui"]}
    session.ask(model, "x" * 100, load={"lora": files})
    assert session.ask(f"{model}+Arr", "x" * 100).done.usage.cached_tokens == 0
    replies = session.together([request(f"{model}{name}") for name in ["", "+Arr", "+Oui"] * 4])
    assert [reply.message.text for reply in replies] == ["Hello", "Arr!", "Oui."] * 4
    with pytest.raises(NotFound, match="Arr, Oui") as caught:
        session.ask(f"{model}+other")
    assert caught.value.message == "m.gguf has no adapter of that name"
    with pytest.raises(EngineError, match="no adapter"):
        session.ask(model, load={"lora": {"bad": str(model)}})


def test_a_draft_model_changes_nothing_and_must_share_the_vocabulary(session, tmp_path):
    words = [f" w{number}" for number in range(40)]
    model = scripted_model(tmp_path / "m.gguf", words)
    plain = session.ask(model).message.text
    assert session.ask(model, load={"draft": str(model)}).message.text == plain
    with pytest.raises(InvalidRequest, match="vocabularies differ"):
        session.ask(model, load={"draft": str(random_model(tmp_path / "r.gguf", "llama"))})
