"""Bytes as people's programs save them, turned into text."""

import codecs

from fireside.runtime.core.errors import InvalidRequest

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
WESTERN = "cp1252"
# What Excel and Notepad write in the other regions.
CODE_PAGES = [WESTERN, "cp1250", "cp1251", "cp1253", "cp932", "gb18030", "cp949", "cp950"]


def encoding_of(data: bytes) -> str | None:
    """The codec for these bytes, which may be a sample, or None if they are binary."""
    for mark, encoding in MARKS.items():
        if data.startswith(mark):
            return encoding
    if b"\0" in data:
        return None
    # UTF-8 with a stray or cut byte is still UTF-8: any other codec would garble all the rest.
    text = data.decode(errors="replace")
    if 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore")):
        return "utf-8"
    from charset_normalizer import from_bytes

    matches = from_bytes(data, cp_isolation=CODE_PAGES)
    # The library breaks a tie by name, and would read Spanish or French as Czech.
    if not matches or any(WESTERN in match.could_be_from_charset for match in matches):
        return WESTERN
    return str(matches[0].encoding)


def codec_name(encoding: str) -> str:
    """Python's name for a text encoding that the user has named."""
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise InvalidRequest(
            f"{encoding!r} is not a text encoding",
            "name one such as utf-8, utf-16, windows-1250 or shift-jis",
        ) from None
    return codecs.lookup(encoding).name


def decode(data: bytes, encoding: str | None = None) -> str | None:
    """The text, without a byte-order mark and with plain line ends, or None if it is binary."""
    if not (encoding := codec_name(encoding) if encoding else encoding_of(data)):
        return None
    text = data.decode(encoding, "replace").removeprefix("\ufeff")
    return None if "\0" in text else text.replace("\r\n", "\n").replace("\r", "\n")
