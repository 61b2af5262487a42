"""Decode text files, detecting their encoding where it is not given."""

import codecs

from fireside.runtime.core import system
from fireside.runtime.core.errors import InvalidRequest

# The limit on any one text, which is several times what the longest context holds.
MAX_CHARACTERS = 16 * 10**6
WINDOWS_1252 = "cp1252"
# What Excel and Notepad write in each region, and the commonest encodings of older Macs and Unix.
LEGACY_ENCODINGS = [
    *(f"cp{number}" for number in (*range(1250, 1259), 874, 932, 949)),
    *("gb18030", "big5hkscs", "mac-roman", "iso8859-2", "koi8-r", "euc-jp"),
]
WIDE_ENCODINGS = ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
# chardet does not weigh how common a code page is. So its choice is ambiguous where
# Windows-1252, by far the commonest, has this share of its confidence and gives another text.
AMBIGUITY_RATIO = 0.4


class EncodingError(InvalidRequest):
    """Bytes are not text in their encoding, or the encoding is in doubt."""


def decode(data: bytes, encoding: str | None = None, name: str = "the file") -> str | None:
    """Decode bytes to text with no BOM and with LF line ends. Binary data gives None."""
    if not (encoding := codec_name(encoding) if encoding else detect_codec(data, name)):
        return None
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise EncodingError(
            f"line {line:,} of {name} is not {display_name(encoding)} text", "save it all as UTF-8"
        ) from None
    return None if "\0" in text else text.replace("\r\n", "\n").replace("\r", "\n")


def detect_codec(data: bytes, name: str) -> str | None:
    """Detect the codec of these bytes, which may be a sample. Binary data gives None."""
    is_wide = b"\0" in data or data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # UTF-8 skips chardet, which is slow to import and takes a log with colour codes for binary.
    if not is_wide and (data.startswith(codecs.BOM_UTF8) or _is_utf8(data)):
        return "utf-8"
    import chardet

    # chardet scores only the first 16 kB, and lines of ASCII score alike in every code page.
    lines = (line for line in data.splitlines() if not line.isascii())
    sample = data if is_wide else b"\n".join(lines)
    candidates = WIDE_ENCODINGS if is_wide else LEGACY_ENCODINGS + system.console_encodings()
    best, *others = chardet.detect_all(
        sample,
        ignore_threshold=True,
        compat_names=False,
        include_encodings=candidates,
        no_match_encoding=None if is_wide else WINDOWS_1252,
    )
    close = [each for each in others if each["confidence"] > AMBIGUITY_RATIO * best["confidence"]]
    if (chosen := best["encoding"]) and any(each["encoding"] == WINDOWS_1252 for each in close):
        words = (sample.decode(codec, "replace").split() for codec in (WINDOWS_1252, chosen))
        for western, other in zip(*words, strict=False):
            if western != other:
                raise EncodingError(
                    f"{name} may be Windows-1252 ({western[:60]!r})"
                    f" or {display_name(chosen)} ({other[:60]!r})",
                    "save it as UTF-8",
                )
    return chosen


def _is_utf8(data: bytes) -> bool:
    """Whether data is mostly UTF-8. For a few stray bytes, chardet would garble all of it."""
    valid = data.decode(errors="ignore")
    stray_bytes = len(data) - len(valid.encode())
    return stray_bytes <= len(valid) - len(valid.encode("ascii", "ignore"))


def check_length(num_characters: int, name: str) -> None:
    if num_characters > MAX_CHARACTERS:
        raise InvalidRequest(
            f"{name} has more than {MAX_CHARACTERS:,} characters, which no context holds",
            "split it, or pass the part that matters",
        )


def codec_name(encoding: str) -> str:
    """Look up Python's name for a text encoding that the user has named."""
    try:
        "a".encode(encoding, "replace")
    except (LookupError, ValueError):
        raise InvalidRequest(
            f"{encoding!r} is not a text encoding",
            "name one such as utf-8, utf-16, windows-1250 or shift-jis",
        ) from None
    return codecs.lookup(encoding).name


def display_name(codec: str) -> str:
    return f"Windows-{codec[2:]}" if codec.startswith("cp125") else codec.upper()
