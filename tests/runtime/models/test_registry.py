"""Loading, reloading and losing engines; adapters and draft models."""

import asyncio

import numpy as np
import pytest
from gguf import GGUFReader, GGUFWriter

from fireside.runtime import chat, pool
from fireside.runtime.errors import EngineError, InvalidRequest, NoRoom, NotFound
from fireside.templates import limits
from fireside.templates.events import Done
from fireside.templates.reply import fold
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


def test_an_option_left_out_accepts_what_is_loaded_and_a_conflict_reloads(session, tmp_path):
    model = scripted_model(tmp_path / "m.gguf", "Seven")
    session.ask(model, load={"ctx": 512, "parallel": 2})
    engines = session.engines()
    session.ask(model)
    session.ask(model, load={"ctx": 512})
    assert session.engines() == engines
    session.ask(model, load={"ctx": 1024})
    assert any("reloading" in text and "--ctx" in text for text in session.notices)
    assert [(status.ctx, status.parallel) for status in session.pool.status()] == [(1024, 2)]
    assert len(session.engines()) == 1


def test_a_reload_waits_for_all_the_choices_of_a_request(session, tmp_path, caplog):
    model = scripted_model(tmp_path / "m.gguf", "Seven")
    session.ask(model, load={"ctx": 512})

    async def choices():
        async with chat.generate_all(session.pool, [request(model)] * 3) as generations:
            return [fold([event async for event in each]) for each in generations]

    async def both():
        reload = session.reply(request(model, load={"ctx": 1024}))
        return await asyncio.wait_for(asyncio.gather(choices(), reload), 120)

    with caplog.at_level("INFO", "fireside"):
        several, one = session.run(both())
    assert [reply.message.text for reply in [*several, one]] == ["Seven"] * 4
    assert "once its running requests end: --ctx changed" in caplog.text


@pytest.mark.parametrize("by_name", [False, True])
def test_a_stop_during_a_load_ends_it_with_a_plain_error(session, tmp_path, by_name):
    model = scripted_model(tmp_path / "m.gguf", "Seven")

    async def stop():
        client = asyncio.create_task(session.reply(request(model)))
        while not session.engines():
            await asyncio.sleep(0)
        assert await session.pool.unload(str(model) if by_name else None) == [str(model)]
        await client

    with pytest.raises(EngineError, match="stopped while it was loading"):
        session.run(stop())
    assert not session.engines()
    assert session.ask(model).message.text == "Seven"


def test_a_killed_engine_fails_its_stream_and_the_next_request_starts_another(session, tmp_path):
    model = scripted_model(tmp_path / "m.gguf", ["on", "on"], context=100_000)

    async def kill_mid_reply():
        async with chat.generate(session.pool, request(model, load={"ctx": 90_000})) as generation:
            async for event in generation:
                assert not isinstance(event, Done)
                for engine in session.engines():
                    engine.kill()

    with pytest.raises(EngineError, match="killed"):
        session.run(kill_mid_reply())
    assert session.ask(model, max_tokens=2).message.text == "onon"
    assert session.pool.status()[0].ctx == 90_000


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


def test_the_longest_idle_model_makes_room(session, tmp_path, monkeypatch):
    models = [scripted_model(tmp_path / f"{name}.gguf", name) for name in "abc"]
    start = pool.Engine.start

    async def room_for_two(load, notify):
        if len(session.engines()) == 2:
            raise NoRoom("no room")
        return await start(load, notify)

    monkeypatch.setattr(pool.Engine, "start", room_for_two)
    assert [session.ask(models[index]).message.text for index in (0, 1, 0, 2)] == list("abac")
    assert [status.name for status in session.pool.status()] == [str(models[0]), str(models[2])]
    assert any("to make room" in text for text in session.notices)


def test_a_slow_template_is_stopped_and_holds_up_no_other_model(session, tmp_path, monkeypatch):
    loops = "{% for i in range(100000) %}" * 3 + "{% endfor %}" * 3
    source = f"{{% if messages[0].content == 'Spin' %}}{loops}{{% endif %}}{CHATML}"
    slow, quick = (scripted_model(tmp_path / f"{name}.gguf", name, source) for name in "sq")
    assert [session.ask(model).message.text for model in (slow, quick)] == ["s", "q"]
    monkeypatch.setattr(limits, "MAX_SECONDS", 0.3)

    async def crowd():
        spinning = [asyncio.create_task(session.reply(request(slow, "Spin"))) for _ in range(100)]
        await asyncio.wait(spinning, return_when=asyncio.FIRST_COMPLETED)
        await session.reply(request(quick))
        waiting = sum(task.cancel() for task in spinning)
        return waiting, await asyncio.gather(*spinning, return_exceptions=True)

    waiting, outcomes = session.run(crowd())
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
    with pytest.raises(NotFound, match="Arr, Oui"):
        session.ask(f"{model}+other")
    with pytest.raises(EngineError, match="no adapter"):
        session.ask(model, load={"lora": {"bad": str(model)}})


def test_a_draft_model_changes_nothing_and_must_share_the_vocabulary(session, tmp_path):
    words = [f" w{number}" for number in range(40)]
    model = scripted_model(tmp_path / "m.gguf", words)
    plain = session.ask(model).message.text
    assert session.ask(model, load={"draft": str(model)}).message.text == plain
    with pytest.raises(InvalidRequest, match="vocabularies differ"):
        session.ask(model, load={"draft": str(random_model(tmp_path / "r.gguf", "llama"))})
