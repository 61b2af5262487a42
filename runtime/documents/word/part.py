"""Extract the text of one part of a Word file: the body, a header, or the footnotes."""

import posixpath
import re
from collections.abc import Iterator
from itertools import groupby
from xml.etree.ElementTree import Element

from fireside.runtime.documents.extract import (
    SCRIPTS,
    STRUCK,
    Omission,
    ReadEmbedded,
    add_marks,
    merged_cell_filler,
)
from fireside.runtime.documents.office_package import Package, drawing_lines, is_on, value
from fireside.runtime.documents.word.equations import equation_text
from fireside.runtime.documents.word.numbering import Numbering, Styles, format_number
from fireside.runtime.documents.word.symbols import symbol_text

CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# Deleted text, phonetic guides, and properties, which may hold a `tab` of another kind.
SKIPPED = {"del", "moveFrom", "rt", "pPr", "rPr", "sdtPr", "tcPr", "sectPr"}
# A paragraph whose end is deleted runs on into the next, and so does a drop cap.
JOINS_NEXT_PARAGRAPH = [
    "pPr/rPr/del",
    "pPr/rPr/moveFrom",
    "pPr/framePr[@dropCap='drop']",
    "pPr/framePr[@dropCap='margin']",
]
NOTE_STYLES = {"footnote": "decimal", "endnote": "lowerRoman", "comment": "decimal"}
EMBEDDED_SUFFIXES = (".docx", ".docm", ".xlsx", ".xlsm", ".xls", ".txt")
MAX_COLUMNS = 64
# Word measures in 914,400ths of an inch. Within its margins, a page has about 58 square inches.
MIN_PAGE_IMAGE_AREA = 30 * 914_400**2


class WordFile:
    """The state that the parts of one file share."""

    def __init__(self, package: Package, name: str, read_embedded: ReadEmbedded) -> None:
        self.package, self.name, self.read_embedded = package, name, read_embedded
        self.main_path = next(package.related("", "officeDocument"), "word/document.xml")
        self.styles = Styles(self.xml("styles"))
        self.numbering = Numbering(self.xml("numbering"), self.styles)
        self.omissions: list[Omission] = []
        # For each kind of note, the labels by id, in the order of their references.
        self.note_labels: dict[str, dict[str, str]] = {kind: {} for kind in NOTE_STYLES}

    def xml(self, kind: str) -> Element:
        """Parse the part of this kind. It is an empty element if the file has none."""
        path = next(self.package.related(self.main_path, kind), None)
        return self.package.xml(path) if path else Element(kind)

    def note_label(self, kind: str, note_id: str) -> str:
        labels = self.note_labels[kind]
        return labels.setdefault(
            note_id, f"[{kind} {format_number(len(labels) + 1, NOTE_STYLES[kind])}]"
        )

    def omit(self, description: str, hint: str = "", is_minor: bool = False) -> None:
        self.omissions.append(Omission(f"{self.name} has {description}", hint, is_minor))


class WordPart:
    def __init__(self, file: WordFile, path: str) -> None:
        self._file = file
        self._related = file.package.relationships(path)
        # The instructions of the fields that are open, such as `HYPERLINK "https://..."`.
        self._fields: list[str] = []
        self._paragraph_style: str | None = None
        self.num_page_images = 0
        self.root = file.package.xml(path)
        _mark_placeholders(self.root)

    def target(self, element: Element, attribute: str = "r:id") -> str:
        """Resolve the path or the URL that an element refers to."""
        relationship = self._related.get(element.get(attribute, ""))
        return relationship.target if relationship else ""

    def blocks(self, container: Element, separator: str = "\n\n") -> str:
        """Extract the paragraphs and tables in an element."""
        texts, unfinished = [], ""
        for block in _find(container, "p", "tbl", "altChunk", "oMathPara"):
            if block.tag != "p":
                texts.append(self._table(block) if block.tag == "tbl" else self._inline(block))
                continue
            self._paragraph_style = value(block, "pPr/pStyle")
            text = unfinished + self._children(block)
            is_hidden = not text.strip() and self._is_hidden(block, "pPr/rPr")
            if is_hidden or any(block.find(path) is not None for path in JOINS_NEXT_PARAGRAPH):
                unfinished = text
            else:
                texts.append(self._paragraph(block, text.strip()))
                unfinished = ""
        return separator.join(filter(None, [*texts, unfinished]))

    def _paragraph(self, paragraph: Element, text: str) -> str:
        label = self._file.numbering.next_label(paragraph)
        outline = self._file.styles.setting(paragraph, "pPr/outlineLvl", self._paragraph_style)
        if text and outline and int(outline) < 9:
            return f"{'#' * (int(outline) + 1)} {label.lstrip()}{text}"
        # A number may stand alone, as in a table's first column. A bullet alone is dropped.
        return (label + text).rstrip() if text or any(map(str.isalnum, label)) else ""

    def _table(self, table: Element) -> str:
        """Write a line for each row. A cell that spans rows is repeated, to keep each row whole."""
        lines: list[str] = []
        above: dict[int, str] = {}
        for row in _find(table, "tr"):
            if row.find("trPr/del") is not None:
                continue
            cells = [""] * min(int(value(row, "trPr/gridBefore") or 0), MAX_COLUMNS)
            for cell in _find(row, "tc"):
                text = self.blocks(cell, "\n").replace("|", "\\|").replace("\n", "<br>")
                if value(cell, "tcPr/vMerge") in ("", "continue"):
                    text = merged_cell_filler(above.get(len(cells), text))
                above[len(cells)] = text
                span = min(int(value(cell, "tcPr/gridSpan") or 1), MAX_COLUMNS)
                cells += [text, *[""] * (span - 1)]
            if any(cells):
                lines.append(f"| {' | '.join(cells)} |")
        return "\n".join(lines)

    def _children(self, element: Element) -> str:
        """Extract the text within a paragraph. Adjacent runs of one format share one mark."""
        pieces = ((self._marks(child), self._inline(child)) for child in element)
        groups = groupby(filter(lambda piece: piece[1], pieces), lambda piece: piece[0])
        return "".join(
            add_marks("".join(text for _, text in group), marks) for marks, group in groups
        )

    def _marks(self, run: Element) -> tuple[str, str]:
        """Choose the marks for a run whose format changes its meaning."""
        if run.tag != "r":
            return "", ""
        setting, style = self._file.styles.setting, value(run, "rPr/rStyle")
        if any(is_on(setting(run, path, style)) for path in ("rPr/strike", "rPr/dstrike")):
            return STRUCK
        return SCRIPTS.get(setting(run, "rPr/vertAlign", style) or "", ("", ""))

    def _inline(self, element: Element) -> str:
        match element.tag:
            case "r":
                return self._run(element)
            case "t":
                return element.text or ""
            case "sym":
                return symbol_text(chr(int(element.attrib["char"], 16)), element.get("font"))
            case "fldChar":
                return self._field_boundary(element)
            case "instrText" if self._fields:
                self._fields[-1] += element.text or ""
            case "fldSimple":
                return self._children(element) + _field_address(element.get("instr", ""))
            case "hyperlink":
                text, address = self._children(element), self.target(element)
                is_shown = address.removeprefix("mailto:").rstrip("/") in text
                return text if is_shown or not text else f"{text} <{address}>"
            case "footnoteReference" | "endnoteReference" | "commentReference":
                kind = element.tag.removesuffix("Reference")
                return self._file.note_label(kind, element.attrib["id"])
            case "oMath":
                return equation_text(element)
            case "oMathPara":
                return "\n".join(map(equation_text, element.findall("oMath")))
            case "AlternateContent":
                # The alternatives show the same thing, such as a text box, to different programs.
                return next(filter(None, map(self._children, element)), "")
            case "drawing" | "pict" | "object":
                return self._drawing(element)
            case "altChunk":
                return self._embedded(self.target(element))
        if element.tag in SKIPPED:
            return ""
        return CHARACTERS.get(element.tag) or self._children(element)

    def _run(self, run: Element) -> str:
        if self._is_hidden(run, "rPr"):
            if run.findtext("t", "").strip():
                self._file.omit("hidden text, which is left out", is_minor=True)
            return ""
        fonts = run.find("rPr/rFonts")
        font = None if fonts is None else fonts.get("ascii")
        return "".join(
            symbol_text(child.text or "", font) if child.tag == "t" else self._inline(child)
            for child in run
        )

    def _is_hidden(self, element: Element, properties: str) -> bool:
        own = value(element, f"{properties}/vanish")
        styles = value(element, f"{properties}/rStyle"), self._paragraph_style
        inherited = (self._file.styles.setting(None, "rPr/vanish", style) for style in styles)
        return is_on(own) if own is not None else any(map(is_on, inherited))

    def _field_boundary(self, boundary: Element) -> str:
        """Track a field's start or end, and return what it adds: a URL, or a form's choice."""
        if boundary.get("fldCharType") == "end" and self._fields:
            return _field_address(self._fields.pop())
        if boundary.get("fldCharType") == "begin":
            self._fields.append("")
        if (box := boundary.find("ffData/checkBox")) is not None:
            state = value(box, "checked")
            return "☒" if is_on(value(box, "default") if state is None else state) else "☐"
        if entries := boundary.findall("ffData/ddList/listEntry"):
            menu = boundary.find("ffData/ddList")
            return entries[int(value(menu, "result") or value(menu, "default") or 0)].get("val", "")
        return ""

    def _drawing(self, drawing: Element) -> str:
        """Extract text boxes, charts, diagrams and embedded files, with a marker for each image."""
        if (embedded := drawing.find("OLEObject")) is not None:
            return self._embedded(self.target(embedded), embedded.get("ProgID", ""))
        style = self._paragraph_style
        texts: list[str] = []
        for item in _find(
            drawing, "txbxContent", "textpath", "chart", "relIds", "blip", "imagedata"
        ):
            match item.tag:
                case "txbxContent":
                    texts += "\n", self.blocks(item, "\n"), "\n"
                case "textpath":
                    texts.append(item.get("string", ""))
                case "chart":
                    texts.append(_chart_text(self._file.package.xml(self.target(item))))
                case "relIds":
                    diagram = self._file.package.xml(self.target(item, "r:dm"))
                    texts.append(f"[diagram: {'; '.join(filter(None, drawing_lines(diagram)))}]")
                case _:
                    texts.append(self._image_marker(drawing))
        self._paragraph_style = style
        return "".join(texts)

    def _image_marker(self, drawing: Element) -> str:
        extent = drawing.find("*/extent")
        if extent is not None and drawing.find("anchor[@behindDoc='1']") is None:
            area = int(extent.get("cx", 0)) * int(extent.get("cy", 0))
            if area >= MIN_PAGE_IMAGE_AREA:
                self.num_page_images += 1
        described = drawing.find("*/docPr[@descr]")
        words = [] if described is None else re.findall(r"[^\s\[\]]+", described.attrib["descr"])
        return f"[picture: {' '.join(words)}]" if words else "[picture]"

    def _embedded(self, path: str, program: str = "") -> str:
        name = posixpath.basename(path)
        if path in self._file.package and name.endswith(EMBEDDED_SUFFIXES):
            extract = self._file.read_embedded(self._file.package.open(path).read(), name)
            self._file.omissions += extract.omissions
            return f"\n{extract.text}\n"
        description = f"an embedded object ({program or name})"
        # Old equations and drawings illustrate the text. Anything else may be a text itself.
        is_minor = program.startswith(("Equation", "Visio", "PBrush", "Paint"))
        self._file.omit(
            f"{description} that cannot be read", "open it in Word and save it as PDF", is_minor
        )
        return f"[{description} that was not read]"


def _find(parent: Element, *tags: str) -> Iterator[Element]:
    """Yield the outermost elements with these tags, through wrappers such as content controls."""
    for child in parent[:1] if parent.tag == "AlternateContent" else parent:
        if child.tag in tags:
            yield child
        elif child.tag not in SKIPPED:
            yield from _find(child, *tags)


def _mark_placeholders(root: Element) -> None:
    """Mark the prompt of an unfilled content control, so that it is not read as a value."""
    for control in root.iter("sdt"):
        if is_on(value(control, "sdtPr/showingPlcHdr")) and (texts := list(control.iter("t"))):
            texts[0].text = f"[not filled in: {texts[0].text or ''}"
            texts[-1].text = f"{texts[-1].text or ''}]"


def _field_address(instruction: str) -> str:
    link = re.match(r'\s*HYPERLINK\s+"([^"]+)"', instruction)
    return f" <{link[1]}>" if link else ""


def _chart_text(chart: Element) -> str:
    """Write a chart's titles, and the values that it stores for each series."""
    parts = list(filter(None, drawing_lines(chart)))
    for series in chart.iter("ser"):
        labels, values = (
            {point.get("idx"): point.findtext("v") for point in points}
            for points in (
                series.findall("cat//pt")[::-1] or series.findall("xVal//pt"),
                series.findall("val//pt") or series.findall("yVal//pt"),
            )
        )
        pairs = (f"{labels[i]} = {v}" if i in labels else f"{v}" for i, v in values.items())
        parts.append(f"{series.findtext('tx//v', 'series')}: {', '.join(pairs)}")
    return f"[chart: {'; '.join(parts)}]"
