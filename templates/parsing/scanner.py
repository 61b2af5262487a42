"""Finds markers in text that arrives in pieces, whatever way it is split."""

import re
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import NamedTuple, TypeVar

T = TypeVar("T")
# A reader is a generator that yields whenever it needs more text.
Reading = Generator[None, None, T]

SLOT = re.compile(r"(NAME|KEY|TYPE|INDEX|(?<![A-Z_])ID|(?<!\[)ARGS|VALUE)")
# The most whitespace, and the longest slot, that a marker may hold. Text that may yet become a
# marker is held back and scanned again, so both are short.
GAP = r"\s{0,64}+"
SLOT_LENGTH = 256


class Found(NamedTuple):
    marker: "Marker"
    text: str
    slots: dict[str, str]


class Exact:
    """A marker that is one exact text."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.first = re.escape(text[0])

    def match(self, text: str, at: int) -> Found | None:
        return Found(self, self.text, {}) if text.startswith(self.text, at) else None

    def may_match(self, text: str, at: int) -> bool:
        """Whether `text` ends in the middle of this marker."""
        return len(text) - at < len(self.text) and self.text.startswith(text[at:])


class Pattern:
    """A marker with slots and free spacing, which one of the characters `then` must follow."""

    def __init__(self, text: str, then: str = "") -> None:
        self.text = text.strip()
        whole, partial = _atoms(self.text, then)
        self.first = r"\S" if SLOT.match(self.text) else re.escape(self.text[0])
        self._whole = re.compile("".join(whole))
        # Each step may match the end of the text instead, so this matches any prefix of the marker.
        self._partial = re.compile("".join(rf"(?:{atom}|\Z)" for atom in partial) + r"\Z")

    def match(self, text: str, at: int) -> Found | None:
        match = self._whole.match(text, at)
        return Found(self, match[0], match.groupdict()) if match else None

    def may_match(self, text: str, at: int) -> bool:
        return self._partial.match(text, at) is not None


Marker = Exact | Pattern
pattern = lru_cache(maxsize=1024)(Pattern)


def _atoms(text: str, then: str) -> tuple[list[str], list[str]]:
    """Regular expressions for the steps of a pattern: to match it whole, and cut short."""
    whole: list[str] = []
    partial: list[str] = []
    pieces = SLOT.split(text)
    for n, piece in enumerate(pieces):
        if n % 2 == 0:
            atoms = _spaced(piece)
            whole += atoms
            partial += atoms
            continue
        ending = re.escape(pieces[n + 1][:1] or "{(")
        letters = r'(?!/)[^<>"\n' if piece == "KEY" else r'[^<>"\s'
        slot = f"{letters}{ending}]{{1,{SLOT_LENGTH}}}+"
        whole.append(slot if piece in pieces[:n] else f"(?P<{piece}>{slot})")
        partial.append(slot)
    if then:
        whole.append(f"(?={GAP}[{re.escape(then)}])")
        partial.append(GAP)
    return whole, partial


def _spaced(text: str) -> list[str]:
    """One atom a character, with gaps for spaces, between tags and around JSON's punctuation."""
    text = re.sub(r'(?<=[>\]}])(?=[<\[\]{}])|(?<=[{\[,:])(?=["{])|(?<=")(?=[:,}])', " ", text)
    return [GAP if atom.isspace() else re.escape(atom) for atom in re.findall(r"\s+|.", text)]


class Markers:
    """Markers to look for together. Where several match, the first listed wins."""

    def __init__(self, markers: Iterable[Marker]) -> None:
        self.markers = list(markers)
        firsts = "".join(dict.fromkeys(marker.first for marker in self.markers))
        self.start = re.compile(f"[{firsts}]" if firsts else "(?!)")


def exact(*texts: str) -> Markers:
    return Markers(Exact(text) for text in texts)


class Scanner:
    """The unread text, and the ways to read on."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        # A length limit ended the text, so more might have followed.
        self.cut = False

    def add(self, text: str) -> None:
        self.text = self.text[self.at :] + text
        self.at = 0

    def put_back(self, text: str) -> None:
        self.text = text + self.text[self.at :]
        self.at = 0

    def until(self, markers: Markers, sink: Callable[[str], object]) -> Reading[Found | None]:
        """Pass text to `sink` up to the next marker, and take that. None at the end of the text."""
        while True:
            found, end = None, len(self.text)
            for start in markers.start.finditer(self.text, self.at):
                found, undecided = self._look(markers, start.start())
                if found or undecided:
                    end = start.start()
                    break
            if end > self.at:
                sink(self.text[self.at : end])
            self.at = end + len(found.text if found else "")
            if found or self.ended:
                return found
            yield

    def take(self, markers: Markers) -> Reading[Found | None]:
        """Take a marker that stands right here, or else nothing."""
        while True:
            found, undecided = self._look(markers, self.at)
            if not undecided:
                self.at += len(found.text if found else "")
                return found
            yield

    def take_rest(self, markers: Markers) -> Reading[Found | None]:
        """Like `take`, but drop a marker that the end of the text cuts short."""
        found = yield from self.take(markers)
        if not found and any(marker.may_match(self.text, self.at) for marker in markers.markers):
            self.at = len(self.text)
        return found

    def spaces(self) -> Reading[str]:
        """Take the whitespace that stands here."""
        taken: list[str] = []
        while (char := (yield from self.peek())).isspace():
            taken.append(char)
            self.at += 1
        return "".join(taken)

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end of the text."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def _look(self, markers: Markers, at: int) -> tuple[Found | None, bool]:
        """The marker at a place, and whether more text is needed to tell."""
        for marker in markers.markers:
            if found := marker.match(self.text, at):
                return found, False
            if not self.ended and marker.may_match(self.text, at):
                return None, True
        return None, False
