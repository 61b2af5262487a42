"""What reading a document gives: its text, and what that text lacks."""

from collections.abc import Callable

from msgspec import Struct


class Omission(Struct, frozen=True):
    """A part of a document that was not read. A marker stands for it in the text."""

    message: str
    hint: str = ""
    # A picture among text, as against a part that may well hold the answer.
    is_minor: bool = False


class Extract(Struct):
    text: str
    omissions: list[Omission] = []


# Reads a file that lies inside another, given its bytes and its own name.
ReadEmbedded = Callable[[bytes, str], Extract]
