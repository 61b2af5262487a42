"""Pictures as people have them, and a real vision model that looks at drawn ones."""

import io
import random
import struct
import zlib
from pathlib import Path

import pytest
from PIL import Image as Pillow
from PIL import ImageDraw

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.llama.pictures import FORMATS, pixels
from fireside.templates.conversation import Image, Message
from tests.support.models import real_model, real_projector
from tests.support.scripted import scripted_model

ORIENTATION = 0x0112
# pi-heif cannot write. This is 64 by 32, red beside blue, and marked to be turned clockwise.
HEIC = (Path(__file__).parents[2] / "fixtures/halves.heic").read_bytes()


def saved(picture, kind, **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def circle(colour):
    picture = Pillow.new("RGB", (512, 128), "white")
    ImageDraw.Draw(picture).ellipse((200, 8, 312, 120), fill=colour)
    return Image(saved(picture, "PNG"))


def test_a_photo_is_turned_upright():
    exif = Pillow.Exif()
    exif[ORIENTATION] = 6
    assert pixels(saved(Pillow.new("RGB", (40, 20)), "JPEG", exif=exif)).size == (20, 40)


def test_a_heic_photo_is_turned_only_once():
    picture = pixels(HEIC)
    assert picture.size == (32, 64)
    assert picture.getpixel((4, 4)) == pytest.approx((255, 0, 0), abs=2)


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "seen"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("RGBA", (0, 0, 0, 0), "WEBP", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("I;16", 32768, "PNG", (128, 128, 128)),
    ],
)
def test_colours_are_seen_as_a_viewer_shows_them(mode, colour, kind, seen):
    picture = pixels(saved(Pillow.new(mode, (8, 8), colour), kind))
    assert picture.getpixel((4, 4)) == pytest.approx(seen, abs=2)


def test_damaged_and_huge_images_are_refused():
    whole = circle("red").data
    for data in [b"", b"<html>", whole[: len(whole) // 2]]:
        with pytest.raises(InvalidRequest, match="damaged"):
            pixels(data)
    header = b"IHDR" + struct.pack(">II", 50_000, 50_000) + whole[24:29]
    with pytest.raises(InvalidRequest, match="64 million"):
        pixels(whole[:12] + header + zlib.crc32(header).to_bytes(4) + whole[33:])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", FORMATS)
def test_any_damage_gives_a_picture_or_a_refusal(kind):
    exif = Pillow.Exif()
    exif[ORIENTATION], exif[0x011A], exif[0x010F] = 6, 72.0, "maker"
    gradient = Pillow.linear_gradient("L").resize((16, 16))
    whole = HEIC if kind == "HEIF" else saved(gradient, kind, exif=exif)
    chance, refused = random.Random(0), 0
    for _ in range(200):
        data = bytearray(whole)
        for _ in range(3):
            data[chance.randrange(min(len(data), 400))] = chance.randrange(16)
        try:
            assert pixels(bytes(data)).mode == "RGB"
        except InvalidRequest:
            refused += 1
    assert refused


def test_a_text_model_refuses_an_image(session, tmp_path):
    with pytest.raises(InvalidRequest, match="cannot see images"):
        session.ask(scripted_model(tmp_path / "m.gguf", "Seven"), circle("red"), "What is this?")


def test_a_projector_is_no_model(session):
    with pytest.raises(InvalidRequest, match="--mmproj"):
        session.ask(real_projector("smolvlm"))


def test_answers_follow_the_picture_which_is_encoded_once(session):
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
