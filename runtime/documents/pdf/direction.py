"""Correct PDFium's order of characters in Arabic or Hebrew lines, from their positions."""

import re
import unicodedata
from collections.abc import Callable
from itertools import groupby

LETTERS = "\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc"
RIGHT_TO_LEFT = re.compile(f"[{LETTERS}]+(?: [{LETTERS}]+)*")
LEFT_TO_RIGHT = re.compile(f"[^{LETTERS}]+")
LIGATURES = {unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB50, 0xFEFD)}

# Gives the left, bottom, right and top of the character at an index.
BoxAt = Callable[[int], tuple[float, float, float, float]]


def reading_order(line: str, box_at: BoxAt) -> list[int]:
    """List the indexes of a line's characters in reading order."""
    order = list(range(len(line)))
    _, bottom, _, top = box_at(0)
    is_level = box_at(len(line) - 1)[1] < top and box_at(len(line) - 1)[3] > bottom

    def middle(index: int) -> float:
        left, _, right, _ = box_at(index)
        return (left + right) / 2

    for run in RIGHT_TO_LEFT.finditer(line):
        indexes = []
        for _, group in groupby(range(*run.span()), box_at):
            glyph = list(group)
            # PDFium reverses the letters of a ligature, unless it split the ligature itself.
            indexes += glyph if line[glyph[0] : glyph[-1] + 1] in LIGATURES else glyph[::-1]
        # In a left-to-right line PDFium reverses the words of a phrase.
        if is_level and middle(indexes[0]) < middle(indexes[-1]):
            words = [[*word] for _, word in groupby(indexes, lambda index: line[index] == " ")]
            indexes = [index for word in reversed(words) for index in word]
        order[run.start() : run.end()] = indexes
    for run in LEFT_TO_RIGHT.finditer(line):
        # In a right-to-left line PDFium reverses the pieces of a name, as in "-1234AB".
        middles = [middle(index) for index in range(*run.span()) if line[index].isalnum()]
        if is_level and any(map(str.isalpha, run[0])) and middles != sorted(middles):
            visual_order = sorted(range(*run.span()), key=middle)
            ends = [place for place, index in enumerate(visual_order) if line[index].isalnum()]
            name = visual_order[ends[0] : ends[-1] + 1]
            for place, index in zip(sorted(name), name, strict=True):
                order[place] = index
    return order
