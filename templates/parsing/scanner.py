"""Finds markers in streamed text, however the text is split into chunks."""

import re
from collections.abc import Callable, Generator, Iterable
from functools import lru_cache
from typing import NamedTuple, TypeVar

T = TypeVar("T")
# A parsing step, written as a generator that yields whenever it needs more text.
Resumable = Generator[None, None, T]

SLOT = re.compile(r"(NAME|KEY|TYPE|INDEX|(?<![A-Z_])ID|(?<!\[)ARGS|VALUE)")
# Limits on the whitespace and on a slot's length within a marker. Text that may yet become a marker
# is buffered and scanned again, so both are short.
GAP = r"\s{0,64}+"
MAX_SLOT_CHARS = 256


class MarkerMatch(NamedTuple):
    marker: "Marker"
    text: str
    slots: dict[str, str]


class ExactMarker:
    """A marker that is one exact text."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.first_char = re.escape(text[0])

    def match(self, text: str, pos: int) -> MarkerMatch | None:
        return MarkerMatch(self, self.text, {}) if text.startswith(self.text, pos) else None

    def is_partial_match(self, text: str, pos: int) -> bool:
        """Whether `text` ends in the middle of this marker."""
        return len(text) - pos < len(self.text) and self.text.startswith(text[pos:])


class PatternMarker:
    """A marker that is a sequence of regex atoms. `lookahead` must follow, after any whitespace."""

    def __init__(self, *atoms: str, lookahead: str = "") -> None:
        # An atom in parentheses is a slot, which may start with nearly any character.
        self.first_char = r"\S" if atoms[0].startswith("(") else atoms[0]
        gap = GAP if lookahead else ""
        self._full = re.compile("".join(atoms) + f"(?={gap}{lookahead})")
        # Each atom may match the end of the text instead, so this matches any prefix of the marker.
        self._partial = re.compile("".join(rf"(?:{atom}|\Z)" for atom in atoms) + rf"{gap}\Z")

    def match(self, text: str, pos: int) -> MarkerMatch | None:
        match = self._full.match(text, pos)
        return MarkerMatch(self, match[0], match.groupdict()) if match else None

    def is_partial_match(self, text: str, pos: int) -> bool:
        return self._partial.match(text, pos) is not None


Marker = ExactMarker | PatternMarker


@lru_cache(maxsize=1024)
def pattern(text: str, argument_starts: str = "") -> PatternMarker:
    """Compile a dialect's marker, which has slots and flexible whitespace.

    If `argument_starts` is given, one of those characters must follow. It fills the ARGS slot.
    """
    atoms: list[str] = []
    pieces = SLOT.split(text.strip())
    for n, piece in enumerate(pieces):
        if n % 2 == 0:
            atoms += _literal_atoms(piece)
            continue
        terminator = re.escape(pieces[n + 1][:1] or "{(")
        char_class = r'(?!/)[^<>"\n' if piece == "KEY" else r'[^<>"\s'
        slot = f"{char_class}{terminator}]{{1,{MAX_SLOT_CHARS}}}+"
        atoms.append(slot if piece in pieces[:n] else f"(?P<{piece}>{slot})")
    lookahead = f"(?P<ARGS>[{re.escape(argument_starts)}])" if argument_starts else ""
    return PatternMarker(*atoms, lookahead=lookahead)


def _literal_atoms(text: str) -> list[str]:
    """One atom per character, allowing whitespace between tags and around JSON's punctuation."""
    text = re.sub(r'(?<=[>\]}])(?=[<\[\]{}])|(?<=[{\[,:])(?=["{])|(?<=")(?=[:,}])', " ", text)
    return [GAP if atom.isspace() else re.escape(atom) for atom in re.findall(r"\s+|.", text)]


class MarkerSet:
    """Markers to look for together. Where several match, the first listed wins."""

    def __init__(self, markers: Iterable[Marker]) -> None:
        self.markers = list(markers)
        first_chars = "".join(dict.fromkeys(marker.first_char for marker in self.markers))
        self.start = re.compile(f"[{first_chars}]" if first_chars else "(?!)")


def exact(*texts: str) -> MarkerSet:
    return MarkerSet(ExactMarker(text) for text in texts)


class Scanner:
    """A buffer of unparsed text. Its readers suspend until enough text has been added."""

    def __init__(self) -> None:
        self.text = ""
        self.pos = 0
        self.ended = False
        # Whether a token limit ended the text, so that more might have followed.
        self.truncated = False

    def add(self, text: str) -> None:
        self.text = self.text[self.pos :] + text
        self.pos = 0

    def put_back(self, text: str) -> None:
        self.text = text + self.text[self.pos :]
        self.pos = 0

    def read_until(
        self, markers: MarkerSet, sink: Callable[[str], object]
    ) -> Resumable[MarkerMatch | None]:
        """Pass text to `sink` up to the next marker, and take that. None at the end of the text."""
        while True:
            found, end = None, len(self.text)
            for start in markers.start.finditer(self.text, self.pos):
                found, undecided = self._match_at(markers, start.start())
                if found or undecided:
                    end = start.start()
                    break
            if end > self.pos:
                sink(self.text[self.pos : end])
            self.pos = end + len(found.text if found else "")
            if found or self.ended:
                return found
            yield

    def take(self, markers: MarkerSet) -> Resumable[MarkerMatch | None]:
        """Consume a marker at the current position, if there is one."""
        while True:
            found, undecided = self._match_at(markers, self.pos)
            if not undecided:
                self.pos += len(found.text if found else "")
                return found
            yield

    def take_or_drop_partial(self, markers: MarkerSet) -> Resumable[MarkerMatch | None]:
        """Like `take`, but discard a partial marker at the end of the text."""
        found = yield from self.take(markers)
        if not found and any(
            marker.is_partial_match(self.text, self.pos) for marker in markers.markers
        ):
            self.pos = len(self.text)
        return found

    def take_whitespace(self) -> Resumable[str]:
        """Consume the whitespace at the current position."""
        taken: list[str] = []
        while (char := (yield from self.peek())).isspace():
            taken.append(char)
            self.pos += 1
        return "".join(taken)

    def peek(self) -> Resumable[str]:
        """The next character, or "" at the end of the text."""
        while self.pos == len(self.text) and not self.ended:
            yield
        return self.text[self.pos : self.pos + 1]

    def _match_at(self, markers: MarkerSet, pos: int) -> tuple[MarkerMatch | None, bool]:
        """The marker at `pos`, if any, and whether more text is needed to decide."""
        for marker in markers.markers:
            if found := marker.match(self.text, pos):
                return found, False
            if not self.ended and marker.is_partial_match(self.text, pos):
                return None, True
        return None, False
