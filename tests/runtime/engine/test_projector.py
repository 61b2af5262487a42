"""A projector is loaded by the first image, and never delays or fails text requests."""

import asyncio
import os

import pytest
from msgspec import structs

from fireside.runtime.core.errors import EngineError, FiresideError
from fireside.runtime.store.library import Library
from tests.runtime.llama.test_vision import circle
from tests.support.random_models import random_model, random_projector
from tests.support.scripted import scripted_model
from tests.support.session import request


@pytest.fixture
def model(tmp_path):
    return random_model(tmp_path / "m.gguf", "llama", context=2048)


@pytest.fixture
def stored_projector(tmp_path, monkeypatch):
    """The path of a projector that every model now has beside it, as a pulled one would."""
    path, find = tmp_path / "mmproj.gguf", Library.find
    monkeypatch.setattr(Library, "find", lambda *a: structs.replace(find(*a), projector=path))
    return path


def memory(session):
    return session.registry.status()[0].memory


def test_a_projector_takes_memory_only_from_the_first_image(session, model, tmp_path):
    session.ask(model, max_tokens=1)
    without_projector = memory(session)
    projector = random_projector(tmp_path / "mmproj.gguf")
    session.ask(model, max_tokens=1, load={"mmproj": str(projector)})
    assert memory(session) == without_projector
    session.together([request(model, circle(c), "?", max_tokens=1) for c in ("red", "blue")])
    assert memory(session) - without_projector == pytest.approx(
        2 * projector.stat().st_size, rel=0.01
    )


@pytest.mark.parametrize("damage", ["missing", "cut", "renamed"])
def test_a_damaged_projector_fails_only_images(session, model, stored_projector, damage):
    whole = random_projector(stored_projector).read_bytes()
    stored_projector.unlink()
    if damage != "missing":
        renamed = whole.replace(b"mm.input_", b"mm.wrong_")
        stored_projector.write_bytes(whole[:9000] if damage == "cut" else renamed)
    session.ask(model, max_tokens=1)
    engines = session.engines()
    with pytest.raises(FiresideError, match=r"mmproj\.gguf.*pull"):
        session.ask(model, circle("red"), "?", max_tokens=1)
    stored_projector.write_bytes(whole)
    session.ask(model, circle("red"), "?", max_tokens=1)
    assert session.engines() == engines


def test_a_mismatched_mmproj_fails_the_load(session, model, tmp_path):
    projector = random_projector(tmp_path / "mmproj.gguf")
    narrow = scripted_model(tmp_path / "narrow.gguf", "Seven")
    for path, named in [(narrow, projector), (model, narrow)]:
        with pytest.raises(EngineError, match="is no image projector"):
            session.ask(path, load={"mmproj": str(named)})


def test_markers_that_the_model_lacks_fail_only_the_image_request(session, model, stored_projector):
    random_projector(stored_projector, "idefics3")
    with pytest.raises(EngineError, match="another vocabulary"):
        session.ask(model, circle("red"), "?")
    assert session.registry.status()


@pytest.mark.posix("needs a named pipe among files")
def test_text_is_served_while_the_projector_loads(session, model, stored_projector):
    # Opening a pipe waits for its other end, which holds the load up for as long as we like.
    os.mkfifo(stored_projector)
    session.ask(model, max_tokens=1)

    async def serve_text_during_load():
        images = [request(model, circle("red"), "?", max_tokens=1)] * 8
        image_tasks = [asyncio.create_task(session.reply(image)) for image in images]
        for _ in range(5):
            await asyncio.wait_for(session.reply(request(model, max_tokens=4)), 30)
        return [task.cancel() for task in image_tasks]

    assert all(session.run(serve_text_during_load()))
    session.engines()[0].kill()
