"""The visible text of one PDF page, with each character's position."""

import math
import re
import sys
import unicodedata
from collections import defaultdict
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import pypdfium2 as pdfium
from pypdfium2 import raw

from fireside.runtime.documents.pdf.direction import RIGHT_TO_LEFT, reading_order

# PDFium puts this for a hyphen at the end of a line, and joins the lines.
LINE_END_HYPHEN = "\x02"
UNKNOWN = "\ufffd"
# Ligatures, and the joined forms of Arabic letters.
PRESENTATION_FORMS = re.compile("[\ufb00-\ufdff\ufe70-\ufefc]+")
# Control codes and private use: what a font with a wrong Unicode map gives.
MEANINGLESS = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd-\uffff]")
# Word's bullets, which are private characters of the Symbol and Wingdings fonts.
BULLETS = "\uf0b7\uf0a7"
# Unknown characters here and there are icons, or the brackets of a formula. They count as
# lost words if they are this share of the page, or if this many different ones are adjacent.
MIN_GARBLED_SHARE = 0.3
MIN_DISTINCT_GARBLED = 5
# A share of the line's height. Wider gaps separate columns, or the labels of a form.
MAX_WORD_GAP = 1.0


class Box(NamedTuple):
    """A rectangle in points, measured from the page's lower left corner."""

    left: float
    bottom: float
    right: float
    top: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.top - self.bottom

    def touches(self, other: "Box") -> bool:
        across = self.left <= other.right and other.left <= self.right
        return across and self.bottom <= other.top and other.bottom <= self.top

    def shares_line(self, other: "Box") -> bool:
        overlap = min(self.top, other.top) - max(self.bottom, other.bottom)
        return overlap > min(self.height, other.height) / 2

    def precedes(self, other: "Box") -> bool:
        return self.shares_line(other) and self.left - self.height / 2 < other.left

    def union(self, other: "Box") -> "Box":
        left, bottom = map(min, self[:2], other[:2])
        right, top = map(max, self[2:], other[2:])
        return Box(left, bottom, right, top)


class Note(NamedTuple):
    """Text that a form field or a comment adds to the page."""

    text: str
    box: Box
    # A check box stands before its label, and a text field after it.
    precedes_label: bool = False


class Phrase(NamedTuple):
    """A run of adjacent characters, by its first and last index."""

    first: int
    last: int
    box: Box


class PageText:
    def __init__(self, page: pdfium.PdfPage) -> None:
        self._textpage = page.get_textpage()
        self._boxes: dict[int, Box] = {}
        indexes = range(self._textpage.count_chars())
        handle = self._textpage.raw
        codes = [raw.FPDFText_GetUnicode(handle, index) for index in indexes]
        self._characters = [chr(code) if code <= sys.maxunicode else UNKNOWN for code in codes]
        self._mark_unknown()
        page_box = Box(*page.get_bbox())
        for line in re.finditer(r"([^\r\n]+)[\r\n]*", "".join(self._characters)):
            # A line that is cropped away is left out. One that runs over the edge stays whole.
            if not any(self.box(index).touches(page_box) for index in range(*line.span(1))):
                self._characters[line.start() : line.end()] = [""] * len(line[0])
            elif RIGHT_TO_LEFT.search(line[1]):
                self._reorder(line[1], line.start())
        self.visible = [i for i in indexes if self._characters[i].strip()]
        self.is_garbled = self._is_garbled(codes)
        # The texts to insert before the character at each index.
        self._notes: dict[int, list[str]] = defaultdict(list)
        self._break_at_rotated_text()

    def __str__(self) -> str:
        parts = [*self._characters, ""]
        for index, notes in self._notes.items():
            parts[index] = "".join(notes) + parts[index]
        # Characters beyond U+FFFF come as surrogate pairs.
        text = "".join(parts).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        text = re.sub(f"(.?){LINE_END_HYPHEN}(?=(.?))", _replace_hyphen, text.replace("\r\n", "\n"))
        text = PRESENTATION_FORMS.sub(lambda form: unicodedata.normalize("NFKC", form[0]), text)
        text = text.replace("\r", "\n").strip()
        return text if text.replace(UNKNOWN, "").strip() else ""

    def box(self, index: int) -> Box:
        if index not in self._boxes:
            self._boxes[index] = Box(*self._textpage.get_charbox(index, loose=True))
        return self._boxes[index]

    def tight_box(self, index: int) -> Box:
        """Get a character's tight box, without the space above and below it."""
        return Box(*self._textpage.get_charbox(index))

    def between(self, first: int, last: int) -> str:
        return "".join(self._characters[first : last + 1])

    @cached_property
    def upright_lines(self) -> list[list[int]]:
        """The visible characters of each line that runs from left to right."""
        lines: list[list[int]] = []
        for index in self.visible:
            if lines and self.box(lines[-1][-1]).precedes(self.box(index)):
                lines[-1].append(index)
            else:
                lines.append([index])
        return [
            line
            for line in lines
            if math.cos(raw.FPDFText_GetCharAngle(self._textpage.raw, line[0])) > 0.9
            and not RIGHT_TO_LEFT.search(self.between(line[0], line[-1]))
        ]

    def join(self, line: list[int]) -> None:
        """Remove the line breaks that PDFium puts within a line, as after a superscript."""
        for index in range(line[0], line[-1]):
            self._characters[index] = self._characters[index].replace("\r", "").replace("\n", " ")

    def put(self, index: int, text: str, is_closing: bool = False) -> None:
        """Add text before the character at `index`. A closing mark goes before any other."""
        self._notes[index].insert(0 if is_closing else len(self._notes[index]), text)

    def text_under(self, boxes: list[Box]) -> str:
        """Extract the text that a highlight covers."""
        return " ".join(" ".join(self._textpage.get_text_bounded(*box) for box in boxes).split())

    def insert(self, note: Note) -> None:
        """Put a note beside its label, since a field's own name is often just a code."""
        if not self._phrases:
            self._notes[len(self._characters)].append(f"\n{note.text}")
            return
        label = min(self._phrases, key=lambda phrase: _distance(note, phrase.box))
        if label.box.shares_line(note.box) and note.box.left < label.box.left:
            self._notes[label.first].append(f"{note.text} ")
            return
        last = label.last
        if label.box.shares_line(note.box):
            # A field may lie within a sentence, on a row of dots or in a gap.
            middle = (note.box.left + note.box.right) / 2
            ends = filter(self._ends_word, range(label.first, label.last + 1))
            last = max((i for i in ends if self.box(i).left < middle), default=last)
        self._notes[last + 1].append(f" {note.text}")

    def _ends_word(self, index: int) -> bool:
        following = "".join(self._characters[index + 1 : index + 2])
        return bool(self._characters[index].strip()) and not following.strip()

    @cached_property
    def _phrases(self) -> list[Phrase]:
        return self.phrases(self.visible)

    def phrases(self, indexes: list[int]) -> list[Phrase]:
        phrases: list[Phrase] = []
        for index in indexes:
            box = self.box(index)
            if phrases and _continues(phrases[-1].box, box):
                phrases[-1] = Phrase(phrases[-1].first, index, phrases[-1].box.union(box))
            else:
                phrases.append(Phrase(index, index, box))
        return phrases

    def _break_at_rotated_text(self) -> None:
        """Break the line before rotated text, which PDFium joins to the word before it."""
        angles = {i: raw.FPDFText_GetCharAngle(self._textpage.raw, i) for i in self.visible}
        for index, angle in angles.items():
            if math.cos(angle - angles.get(index - 1, angle)) < 0.5:
                self._notes[index].append("\n")

    def _reorder(self, line: str, start: int) -> None:
        order = reading_order(line, lambda index: self.box(start + index))
        self._characters[start : start + len(line)] = [line[index] for index in order]

    def _mark_unknown(self) -> None:
        """Replace the characters that their fonts do not map to Unicode."""
        handle, characters = self._textpage.raw, self._characters
        unknown = [i for i in range(len(characters)) if raw.FPDFText_HasUnicodeMapError(handle, i)]
        # PDFium gives such a character's code, which in TeX's bitmap fonts is its ASCII.
        letters = [characters[index] for index in unknown if "a" <= characters[index] <= "z"]
        if len(letters) > len(unknown) / 3 and len(set(letters)) > MIN_DISTINCT_GARBLED:
            unknown = []
        unknown += (match.start() for match in MEANINGLESS.finditer("".join(characters)))
        for index in set(unknown):
            if characters[index] in BULLETS:
                characters[index] = "•"
            elif not raw.FPDFText_IsHyphen(handle, index):
                characters[index] = UNKNOWN

    def _is_garbled(self, codes: list[int]) -> bool:
        runs = groupby(range(len(codes)), lambda index: self._characters[index] == UNKNOWN)
        unknown = [[codes[index] for index in run] for is_unknown, run in runs if is_unknown]
        if sum(map(len, unknown)) > MIN_GARBLED_SHARE * len(self.visible):
            return True
        return any(len(set(run)) >= MIN_DISTINCT_GARBLED for run in unknown)


def _replace_hyphen(match: re.Match[str]) -> str:
    """Keep a hyphen at a line's end, and the line break too if it may only split a word."""
    before, after = match.groups()
    return f"{before}-\n" if before.islower() and after.islower() else f"{before}-"


def _continues(phrase: Box, character: Box) -> bool:
    gap = max(character.left - phrase.right, phrase.left - character.right)
    return phrase.shares_line(character) and gap < MAX_WORD_GAP * phrase.height


def _distance(note: Note, label: Box) -> float:
    """Measure how far a label is from a note, with a penalty for the unusual sides."""
    box = note.box
    across = max(label.left - box.right, box.left - label.right, 0)
    if label.shares_line(box):
        is_usual_side = (label.left > box.left) == note.precedes_label
        return across / 10 if is_usual_side else across + box.height
    down = max(label.bottom - box.top, box.bottom - label.top, 0)
    is_above = label.top > box.top
    return across + (down if is_above else 2 * down) + box.height
