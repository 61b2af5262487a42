"""Compute the numbers and bullets of Word's lists, which the file does not store."""

import re
from collections import defaultdict
from collections.abc import Iterator
from string import ascii_lowercase
from xml.etree.ElementTree import Element

from fireside.runtime.documents.office_package import value

MAX_LEVELS = 9
ROMAN = [
    *[("m", 1000), ("cm", 900), ("d", 500), ("cd", 400), ("c", 100), ("xc", 90)],
    *[("l", 50), ("xl", 40), ("x", 10), ("ix", 9), ("v", 5), ("iv", 4), ("i", 1)],
]
ALPHABETS = {
    "lowerLetter": ascii_lowercase,
    "upperLetter": ascii_lowercase.upper(),
    "russianLower": "абвгдежзиклмнопрстуфхцчшщыэюя",
    "russianUpper": "АБВГДЕЖЗИКЛМНОПРСТУФХЦЧШЩЫЭЮЯ",
}
# Past this, letters and Roman numerals would only repeat.
MAX_LETTERED_NUMBER = 4000


class Styles:
    def __init__(self, root: Element) -> None:
        self._by_id = {style.get("styleId"): style for style in root.findall("style")}

    def chain(self, style_id: str | None) -> Iterator[Element]:
        """Yield a style, and then those that it is based on."""
        seen = set()
        while style_id in self._by_id and style_id not in seen:
            seen.add(style_id)
            yield (style := self._by_id[style_id])
            style_id = value(style, "basedOn")

    def setting(self, element: Element | None, path: str, style_id: str | None) -> str | None:
        """Get a property of a paragraph or a run: its own, or else its style's."""
        settings = (value(source, path) for source in (element, *self.chain(style_id)))
        return next((setting for setting in settings if setting is not None), None)


class Numbering:
    def __init__(self, root: Element, styles: Styles) -> None:
        self._styles = styles
        self._lists = {entry.get("numId"): entry for entry in root.findall("num")}
        self._definitions = {e.get("abstractNumId"): e for e in root.findall("abstractNum")}
        # Lists with one definition share their counters, unless one overrides the start.
        self._counts: dict[Element, dict[int, int]] = defaultdict(dict)
        self._started: set[tuple[str | None, int]] = set()

    def next_label(self, paragraph: Element) -> str:
        """Advance a paragraph's list, and return its label, such as "2.1 "."""
        style = value(paragraph, "pPr/pStyle")
        list_id = self._styles.setting(paragraph, "pPr/numPr/numId", style)
        if (definition := self._definition(list_id)) is None:
            return ""
        levels = {int(level.attrib["ilvl"]): level for level in definition.findall("lvl")}
        starts = {}
        for override in self._lists[list_id].findall("lvlOverride"):
            if (level := override.find("lvl")) is not None:
                levels[int(override.attrib["ilvl"])] = level
            if start := value(override, "startOverride"):
                starts[int(override.attrib["ilvl"])] = int(start)
        styled = (d for d, level in levels.items() if style and value(level, "pStyle") == style)
        depth = int(self._styles.setting(paragraph, "pPr/numPr/ilvl", style) or next(styled, 0))
        if depth not in levels or depth >= MAX_LEVELS:
            return ""

        counts = self._counts[definition]
        if depth in starts and (list_id, depth) not in self._started:
            counts.pop(depth, None)
        self._started.add((list_id, depth))
        starts = {d: int(value(level, "start") or 0) for d, level in levels.items()} | starts
        counts[depth] = counts[depth] + 1 if depth in counts else starts[depth]
        for other, level in levels.items():
            if other < depth:
                counts.setdefault(other, starts[other])
            elif other > depth and depth < int(value(level, "lvlRestart") or other):
                counts.pop(other, None)
        return _label(levels, depth, starts | counts)

    def _definition(self, list_id: str | None) -> Element | None:
        definition = self._definitions.get(value(self._lists.get(list_id), "abstractNumId"))
        # A definition that belongs to a list style only points to it.
        for style in self._styles.chain(value(definition, "numStyleLink")):
            linked = self._lists.get(value(style, "pPr/numPr/numId"))
            return self._definitions.get(value(linked, "abstractNumId"))
        return definition


def _label(levels: dict[int, Element], depth: int, counts: dict[int, int]) -> str:
    level = levels[depth]

    def number(placeholder: re.Match[str]) -> str:
        other = int(placeholder[1]) - 1
        is_legal = level.find("isLgl") is not None
        style = None if is_legal else value(levels.get(other), ".//numFmt")
        return format_number(counts.get(other, 1), style)

    label = value(level, "lvlText") or ""
    if value(level, ".//numFmt") != "bullet":
        label = re.sub("%([1-9])", number, label)
    elif label.strip() and label not in "☐☑☒":
        label = "-"
    return f"{'  ' * depth}{label} " if label.strip() else ""


def format_number(number: int, style: str | None) -> str:
    """Format a number in one of Word's styles. Those of other scripts become digits."""
    if style == "none":
        return ""
    if style == "decimalZero":
        return f"{number:02}"
    if style in ALPHABETS and 0 < number < MAX_LETTERED_NUMBER:
        rounds, place = divmod(number - 1, len(ALPHABETS[style]))
        return ALPHABETS[style][place] * (rounds + 1)
    if style in ("lowerRoman", "upperRoman") and 0 < number < MAX_LETTERED_NUMBER:
        numeral = ""
        for letters, amount in ROMAN:
            count, number = divmod(number, amount)
            numeral += letters * count
        return numeral.upper() if style == "upperRoman" else numeral
    return str(number)
