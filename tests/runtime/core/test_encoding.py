"""Text in the encodings that people's programs save."""

import pytest

from fireside.runtime.core.encoding import decode

TEXTS = [
    ("cp1252", "Zoë paid 5 € for a “café”"),
    ("cp1252", "El niño comió mañana"),
    ("cp1252", "name;price\nMüller;5\n"),
    ("cp1251", "Привет, это обычный русский текст о погоде в городе."),
    ("cp932", "これは日本語の文章です。今日は天気がとても良いですね。"),
    ("gb18030", "这是一段中文文字，今天的天气非常好，我们一起去公园散步。"),
]


@pytest.mark.parametrize(("page", "text"), TEXTS, ids=[page for page, _ in TEXTS])
def test_text_is_the_same_however_it_is_saved(page, text):
    saved = text.replace("\n", "\r\n")
    for encoding in page, "utf-8", "utf-8-sig", "utf-16", "utf-32":
        assert decode(saved.encode(encoding)) == text
    assert decode(f"\ufeff{saved}".encode("utf-16-be")) == text


def test_a_stray_byte_does_not_garble_utf_8():
    assert decode("déjà vu ".encode() + b"\xff") == "déjà vu \ufffd"


def test_binary_data_is_not_text():
    assert decode(b"\x7fELF\0\0") is None
    assert decode(b"\xff\xfe\0\0\0\0\0\0") is None
