"""Text in the encodings that people's programs save."""

import subprocess
import sys

import pytest

from fireside.cli.inputs.files import decode_text
from fireside.runtime.core.encoding import decode
from fireside.runtime.core.errors import InvalidRequest

TEXTS = [
    ("cp1250", "Děkuji"),
    ("cp1250", "id;opinia\n1;Przesyłka dotarła szybko, dziękuję\n"),
    ("cp1250", "id,text\n" + "1,Thanks a lot\n" * 50 + "2,Děkuji\n"),
    ("cp1251", "Привет, это обычный русский текст о погоде в городе."),
    ("cp1251", "Thanks a lot\n" * 5000 + "Привет, это обычный русский текст"),
    ("cp1252", "Renée paid 5 € for a “café”"),
    ("cp1252", "price\n5\n–\n"),
    ("cp1252", "El niño comió mañana"),
    ("cp1252", "name;price\nMüller;5\n"),
    ("cp1253", "Ευχαριστώ πολύ για τη βοήθεια"),
    ("cp1254", "Teşekkür ederim, çok iyi bir ürün"),
    ("cp1255", "תודה רבה על העזרה"),
    ("cp1256", "شكرا جزيلا على المساعدة"),
    ("cp1257", "Ačiū, prekė labai gera ir atėjo greitai"),
    ("cp932", "これは日本語の文章です。今日は天気がとても良いですね。"),
    ("gb18030", "这是一段中文文字，今天的天气非常好，我们一起去公园散步。"),
    ("big5", "這是一段中文文字，今天的天氣非常好，我們一起去公園散步。"),
    ("euc-kr", "도와주셔서 정말 감사합니다"),
    ("mac-roman", "Le colis est arrivé très vite, merci à vous"),
    ("utf-16-le", "name,city\nRenée,Zürich\n"),
    ("utf-16-be", "name,city\nRenée,Zürich\n"),
    ("utf-8", "Renée \ufffd\ufffd\ufffd\ufffd"),
    ("ascii", "\x1b[31mFAILED\x1b[0m\n" * 9),
]


@pytest.mark.parametrize(("page", "text"), TEXTS, ids=[page for page, _ in TEXTS])
def test_text_is_the_same_however_it_is_saved(page, text):
    saved = text.replace("\n", "\r\n")
    for encoding in page, "utf-8", "utf-8-sig", "utf-16", "utf-32":
        assert decode(saved.encode(encoding)) == text
    assert decode(f"\ufeff{saved}".encode("utf-16-be")) == text


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        ("déjà vu\n".encode() + b"\xff", None, "line 2 of a.txt is not UTF-8 text"),
        ("Привет".encode()[:-1], None, "is not UTF-8 text"),
        (b"\xef\xbb\xbfcaf\xe9 cr\xe8me", None, "is not UTF-8 text"),
        ("a cut file".encode("utf-16")[:-1], None, "is not UTF-16 text"),
        (b"caf\xe9", "UTF8", "is not UTF-8 text"),
        (b"\x81", "windows-1252", "is not Windows-1252 text"),
    ],
)
def test_bytes_that_do_not_decode_are_refused(data, encoding, message):
    with pytest.raises(InvalidRequest, match=message) as caught:
        decode_text(data, "a.txt", encoding)
    assert "--encoding" in caught.value.hint


def test_an_ambiguous_code_page_is_refused_and_the_flag_settles_it():
    text = "Zoë paid 5 € for a “café”"
    with pytest.raises(InvalidRequest, match=r"1252 \('Zoë'\) or Windows-1257 \('Zoė'\)"):
        decode_text(text.encode("cp1252"), "a.txt")
    assert decode_text(text.encode("cp1252"), "a.txt", "windows-1252") == text


@pytest.mark.parametrize("name", ["klingon", "base64", "rot13", "undefined", "idna"])
def test_a_codec_that_is_not_a_text_encoding_is_refused(name):
    with pytest.raises(InvalidRequest, match="is not a text encoding"):
        decode(b"", name)


def test_binary_data_is_not_text():
    assert decode(b"\x7fELF\0\0") is None
    assert decode(b"\xff\xfe\0\0\0\0\0\0") is None


def test_utf_8_does_not_import_the_detector():
    code = (
        "import sys; from fireside.runtime.core.encoding import decode;"
        "decode('é'.encode()); print('chardet' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
