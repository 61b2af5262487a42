"""A real vision model that looks at drawn images."""

import io

import pytest
from PIL import Image as Pillow
from PIL import ImageDraw

from fireside.runtime.core.errors import InvalidRequest
from fireside.templates.conversation import Image, Message
from tests.support.models import real_model, real_projector
from tests.support.scripted import scripted_model


def encode_image(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def circle(colour):
    image = Pillow.new("RGB", (512, 128), "white")
    ImageDraw.Draw(image).ellipse((200, 8, 312, 120), fill=colour)
    return Image(encode_image(image, "PNG"))


def test_a_text_model_refuses_an_image(session, tmp_path):
    with pytest.raises(InvalidRequest, match="cannot see images"):
        session.ask(scripted_model(tmp_path / "m.gguf", "Seven"), circle("red"), "What is this?")


def test_a_projector_is_refused_as_a_model(session):
    with pytest.raises(InvalidRequest, match="--mmproj"):
        session.ask(real_projector("smolvlm"))


def test_answers_follow_the_image_which_is_encoded_once(session):
    model = real_model("smolvlm")
    options = {"max_tokens": 12, "load": {"mmproj": str(real_projector("smolvlm")), "ctx": 2048}}
    question = Message("user", [circle("red"), "What color is the circle?"])
    red = session.ask(model, messages=[question], **options)
    assert "red" in red.message.text.lower()

    turns = [question, red.message, Message("user", ["What color is the background?"])]
    follow_up = session.ask(model, messages=turns, **options)
    assert "white" in follow_up.message.text.lower()
    assert follow_up.done.usage.cached_tokens >= red.done.usage.prompt_tokens

    blue = session.ask(model, circle("blue"), "What color is the circle?", **options)
    assert "blue" in blue.message.text.lower()
    assert blue.done.usage.cached_tokens < 10
