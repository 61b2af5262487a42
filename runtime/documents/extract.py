"""What reading a document gives: its text, and what that text lacks."""

import re
from collections.abc import Callable

from msgspec import Struct

MAX_PICTURE_SHARE = 0.1
MIN_PAGES_FOR_COVER = 5
# What stands before and after text whose format changes its meaning.
STRUCK = ("[struck out: ", "]")
SCRIPTS = {"superscript": ("^(", ")"), "subscript": ("_(", ")")}
# Raised text that means the same on the line.
NEEDS_NO_MARK = re.compile(r"\s*(st|nd|rd|th|[®™©*†‡°]+|\[\w+note \w+\])?\s*")
AMOUNT = re.compile(r"\W*\d[\d.,\s]*\W*([A-Z]{3})?")


class Omission(Struct, frozen=True):
    """A part of a document that was not read."""

    message: str
    hint: str = ""
    # A picture among text, as against a part that may well hold the answer.
    is_minor: bool = False


class Extract(Struct):
    text: str
    omissions: list[Omission] = []


def marked(text: str, marks: tuple[str, str]) -> str:
    return text if NEEDS_NO_MARK.fullmatch(text) else text.join(marks)


def continued(text: str) -> str:
    """The rest of a merged cell. A label is repeated, but an amount would then be counted twice."""
    return "[already counted]" if AMOUNT.fullmatch(text) else text


def are_illustrations(pictures: int, pages: int, has_cover: bool) -> bool:
    """Whether pages that are pictures are few enough to be a cover and figures, and not content."""
    if has_cover and pages >= MIN_PAGES_FOR_COVER:
        pictures -= 1
    return pictures <= MAX_PICTURE_SHARE * pages


# Reads a file that lies inside another, given its bytes and its own name.
ReadEmbedded = Callable[[bytes, str], Extract]
