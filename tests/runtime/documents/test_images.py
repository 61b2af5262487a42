"""Decoding image files as people have them."""

import random
import struct
import zlib
from pathlib import Path

import pytest
from PIL import Image as Pillow

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.documents.images import FORMATS, pixels
from tests.runtime.llama.test_vision import circle, saved

ORIENTATION = 0x0112
# pi-heif cannot write. This is 64 by 32, red beside blue, and marked to be turned clockwise.
HEIC = (Path(__file__).parents[2] / "fixtures/halves.heic").read_bytes()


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
