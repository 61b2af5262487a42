"""Decoding image files: orientation, colours and damage."""

import random
import struct
import zlib
from pathlib import Path

import pytest
from PIL import Image as Pillow

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.documents.images import FORMATS, decode_image
from tests.runtime.llama.test_vision import circle, encode_image

ORIENTATION = 0x0112
# pi-heif cannot write. This is 64 by 32, red beside blue, and marked to be turned clockwise.
HEIC = (Path(__file__).parents[2] / "fixtures/halves.heic").read_bytes()


def test_a_photo_is_turned_upright():
    exif = Pillow.Exif()
    exif[ORIENTATION] = 6
    assert decode_image(encode_image(Pillow.new("RGB", (40, 20)), "JPEG", exif=exif)).size == (
        20,
        40,
    )


def test_a_heic_photo_is_turned_only_once():
    image = decode_image(HEIC)
    assert image.size == (32, 64)
    assert image.getpixel((4, 4)) == pytest.approx((255, 0, 0), abs=2)


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "expected"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", (255, 255, 255)),
        ("RGBA", (0, 0, 0, 0), "WEBP", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("I;16", 32768, "PNG", (128, 128, 128)),
    ],
)
def test_colours_are_seen_as_a_viewer_shows_them(mode, colour, kind, expected):
    image = decode_image(encode_image(Pillow.new(mode, (8, 8), colour), kind))
    assert image.getpixel((4, 4)) == pytest.approx(expected, abs=2)


def test_damaged_and_huge_images_are_refused():
    intact = circle("red").data
    for data in [b"", b"<html>", intact[: len(intact) // 2]]:
        with pytest.raises(InvalidRequest, match="damaged"):
            decode_image(data)
    header = b"IHDR" + struct.pack(">II", 50_000, 50_000) + intact[24:29]
    with pytest.raises(InvalidRequest, match="64 million"):
        decode_image(intact[:12] + header + zlib.crc32(header).to_bytes(4) + intact[33:])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", FORMATS)
def test_any_damage_gives_an_image_or_a_refusal(kind):
    exif = Pillow.Exif()
    exif[ORIENTATION], exif[0x011A], exif[0x010F] = 6, 72.0, "maker"
    gradient = Pillow.linear_gradient("L").resize((16, 16))
    intact = HEIC if kind == "HEIF" else encode_image(gradient, kind, exif=exif)
    rng, refused = random.Random(0), 0
    for _ in range(200):
        data = bytearray(intact)
        for _ in range(3):
            data[rng.randrange(min(len(data), 400))] = rng.randrange(16)
        try:
            assert decode_image(bytes(data)).mode == "RGB"
        except InvalidRequest:
            refused += 1
    assert refused
