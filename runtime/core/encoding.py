"""Bytes as people's programs save them, turned into text."""

import codecs
import re

from fireside.runtime.core.errors import InvalidRequest

WESTERN = "cp1252"
# What Excel and Notepad write in each region, and the commonest encodings of older Macs and Unix.
LEGACY = [
    *(f"cp{number}" for number in (*range(1250, 1259), 874, 932, 949)),
    *("gb18030", "big5hkscs", "mac-roman", "iso8859-2", "koi8-r", "euc-jp"),
]
WIDE = ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
# A few accents say little about a code page. Windows-1252, the commonest, wins a tie. If it comes
# close to the winner's confidence, by ratio or by difference, the text is refused.
TIE_RATIO, CLOSE_RATIO, CLOSE_DIFFERENCE = 0.99, 0.8, 0.01


class EncodingError(InvalidRequest):
    """Bytes are not text in their encoding, or the encoding is in doubt."""


def decode(data: bytes, encoding: str | None = None, name: str = "the file") -> str | None:
    """The text, without a byte-order mark and with plain line ends, or None if it is binary."""
    if not (encoding := codec_name(encoding) if encoding else encoding_of(data, name)):
        return None
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise EncodingError(
            f"line {line:,} of {name} is not {usual_name(encoding)} text", "save it all as UTF-8"
        ) from None
    return None if "\0" in text else text.replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(data: bytes, name: str) -> str | None:
    """The codec for these bytes, which may be a sample, or None if they are binary."""
    is_wide = b"\0" in data or data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not is_wide and (data.startswith(codecs.BOM_UTF8) or _is_utf8(data)):
        return "utf-8"
    import chardet

    if not is_wide:
        # Lines of ASCII score alike in every code page, and would drown the others.
        data = b"".join(line for line in data.splitlines(True) if not line.isascii())
    guesses = chardet.detect_all(
        data,
        ignore_threshold=True,
        max_bytes=len(data),
        compat_names=False,
        include_encodings=WIDE if is_wide else LEGACY,
        no_match_encoding=None,
    )
    confidence = {guess["encoding"]: guess["confidence"] for guess in guesses}
    if not (best := guesses[0]["encoding"]) or WESTERN not in confidence:
        return best
    western, top = confidence[WESTERN], confidence[best]
    if western >= TIE_RATIO * top or not (line := _differing_line(data, best)):
        return WESTERN
    if western > CLOSE_RATIO * top or western > max(top / 2, top - CLOSE_DIFFERENCE):
        readings = (f"{usual_name(each)} ({_accented(line, each)!r})" for each in (WESTERN, best))
        raise EncodingError(f"{name} may be {' or '.join(readings)}", "save it as UTF-8")
    return best


def _is_utf8(data: bytes) -> bool:
    """Whether it is UTF-8, perhaps with stray bytes, for which a code page would garble it all."""
    valid = data.decode(errors="ignore")
    stray_bytes = len(data) - len(valid.encode())
    return stray_bytes <= len(valid) - len(valid.encode("ascii", "ignore"))


def _differing_line(data: bytes, encoding: str) -> bytes:
    """The first line that reads otherwise than in Windows-1252, if there is one."""
    for line in data.splitlines():
        if line.decode(encoding, "replace") != line.decode(WESTERN, "replace"):
            return line
    return b""


def _accented(line: bytes, encoding: str) -> str:
    words = re.split(r'[\s,;|"]', line.decode(encoding, "replace"))
    return " ".join(word for word in words if not word.isascii())[:60]


def codec_name(encoding: str) -> str:
    """Python's name for a text encoding that the user has named."""
    try:
        "a".encode(encoding, "replace")
    except (LookupError, ValueError):
        raise InvalidRequest(
            f"{encoding!r} is not a text encoding",
            "name one such as utf-8, utf-16, windows-1250 or shift-jis",
        ) from None
    return codecs.lookup(encoding).name


def usual_name(codec: str) -> str:
    return f"Windows-{codec[2:]}" if codec.startswith("cp125") else codec.upper()
