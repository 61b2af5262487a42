"""Read what a PDF holds beside its page text: form values, comments and attached files.

pypdf reads these, because PDFium takes a box's state from its appearance, which may be missing.
"""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from fireside.runtime.documents.pdf.page import Box, Note, PageText

if TYPE_CHECKING:
    import pypdf

# Flags of an annotation, and of a field.
HIDDEN = 1 << 1 | 1 << 5
PASSWORD, RADIO, PUSH_BUTTON = 1 << 13, 1 << 15, 1 << 16
MAX_FIELD_DEPTH = 32
# What an annotation does to the text under it.
MARKUP = {"/Highlight": "highlighted", "/Underline": "underlined", "/StrikeOut": "struck out"}

Entries = dict[str, Any]


class Annotations:
    def __init__(self, document: pdfium.PdfDocument) -> None:
        self._document = document
        self._page_attachments: list[tuple[bytes, str]] = []

    @cached_property
    def _reader(self) -> "pypdf.PdfReader":
        import pypdf

        # PDFium's copy is repaired and decrypted, so both libraries see the same pages.
        self._document.save(copy := io.BytesIO(), flags=raw.FPDF_REMOVE_SECURITY)
        return pypdf.PdfReader(copy)

    def has_fields(self) -> bool:
        return any(
            entries.get("/Subtype") == "/Widget"
            for index in range(len(self._document))
            for entries in self._entries(index)
        )

    def page_notes(self, page: pdfium.PdfPage, index: int, text: PageText) -> Iterator[Note]:
        """Yield a note for each visible field and comment on a page."""
        if _has_only_links(page):
            return
        for entries in self._entries(index):
            if entries.get("/F", 0) & HIDDEN or len(entries.get("/Rect", ())) != 4:
                continue
            box, kind = _box(entries["/Rect"]), entries.get("/Subtype")
            if kind == "/Widget":
                field = _inherit_entries(entries)
                if words := _field_text(field):
                    yield Note(words, box, precedes_label=field.get("/FT") == "/Btn")
            elif kind == "/FileAttachment":
                self._add_attachment(_resolve(entries.get("/FS")))
            elif kind not in ("/Link", "/Popup") and (words := _comment(entries, text)):
                # A comment on marked words goes after them.
                yield Note(words, box._replace(left=box.right) if kind in MARKUP else box)

    def attached_files(self) -> list[tuple[bytes, str]]:
        """List the bytes and names of the document's files, and of those on pages read so far."""
        files = []
        for file in map(self._document.get_attachment, range(self._document.count_attachments())):
            # An attachment that only names a file elsewhere has no data.
            with suppress(pdfium.PdfiumError):
                files.append((bytes(file.get_data()), file.get_name()))
        return list(dict.fromkeys([*files, *self._page_attachments]))

    def _entries(self, index: int) -> list[Entries]:
        annotations = _resolve(self._reader.pages[index]).get("/Annots")
        return list(map(_resolve, annotations)) if isinstance(annotations, list) else []

    def _add_attachment(self, file: Entries) -> None:
        if stream := _resolve(file.get("/EF")).get("/F"):
            self._page_attachments.append(
                (stream.get_data(), _text(file.get("/UF") or file.get("/F")))
            )


def _has_only_links(page: pdfium.PdfPage) -> bool:
    """Whether a page has no annotation but links. That is usual, and saves loading pypdf."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        raw.FPDFPage_CloseAnnot(annotation)
        if kind != raw.FPDF_ANNOT_LINK:
            return False
    return True


def _field_text(field: Entries) -> str:
    """Format a field, as in `[Name: Ada]` or `[Newsletter: checked]`."""
    flags, value = field.get("/Ff", 0), field.get("/V")
    label = _text(field.get("/TU")).rstrip(":") or field["name"]
    match field.get("/FT"):
        case "/Btn" if flags & PUSH_BUTTON:
            return ""
        case "/Btn":
            return _button_text(field, label)
        case "/Sig":
            shown = "signed" if value else "not signed"
        case "/Ch":
            pairs = (option.get_object() for option in field.get("/Opt", ()))
            labels = {_text(p[0]): _text(p[-1]) for p in pairs if isinstance(p, list) and p}
            chosen = map(_text, value if isinstance(value, list) else [value])
            shown = ", ".join(labels.get(choice, choice) for choice in chosen)
        case _ if flags & PASSWORD:
            shown = "(hidden)"
        case _:
            shown = _text(value) or _strip_tags(field.get("/RV")) or _drawn_text(field)
    return f"[{label or 'field'}: {shown or '(empty)'}]"


def _button_text(field: Entries, label: str) -> str:
    """Format a check box, or a radio button, whose field's value names the chosen one."""
    appearances = _resolve(field.get("/AP")).get("/N")
    states = [] if hasattr(appearances, "get_data") else map(_text, _resolve(appearances))
    own_state = next((state for state in states if state != "Off"), "")
    value, shown_state = _text(field.get("/V")), _text(field.get("/AS"))
    is_radio = field.get("/Ff", 0) & RADIO
    if is_radio and not own_state:
        return f"[{label}: {value if value not in ('', 'Off') else '(empty)'}]"
    is_chosen = value == own_state if own_state else value != "Off"
    is_checked = shown_state not in ("", "Off") or bool(value and is_chosen)
    options = field.get("/Opt", ())
    if own_state.isdecimal() and int(own_state) < len(options):
        own_state = _text(options[int(own_state)])
    # These are the default names of a check box's on state, so they add nothing to the label.
    if is_radio or own_state not in ("", "Yes", "On", "1"):
        label = f"{label}, {own_state}"
    return f"[{label}: {'checked' if is_checked else 'not checked'}]"


def _comment(entries: Entries, page: PageText) -> str:
    kind = entries.get("/Subtype")
    words = _text(entries.get("/Contents")) or _strip_tags(entries.get("/RC"))
    if kind == "/FreeText":
        # Free text is drawn on the page, and is how people fill a form that has no fields.
        return f"[written: {words}]" if (words := words or _drawn_text(entries)) else ""
    if kind == "/Stamp":
        words = " ".join(filter(None, [_drawn_text(entries), words])) or _text(entries.get("/Name"))
        return f"[stamp: {words or 'a picture'}]"
    author = _text(entries.get("/T"))
    parts = [f"comment by {author}: {words}" if author else f"comment: {words}"] if words else []
    if kind in MARKUP:
        points = entries.get("/QuadPoints", ())
        boxes = [_box(points[start : start + 8]) for start in range(0, len(points) - 7, 8)]
        if covered := page.text_under(boxes or [_box(entries["/Rect"])]):
            parts.insert(0, f'{MARKUP[kind]}: "{covered}"')
    return f"[{'; '.join(parts)}]" if parts else ""


def _drawn_text(entries: Entries) -> str:
    """Extract the text of an annotation's appearance stream, for one that stores no other."""
    import pypdf

    stream = _resolve(entries.get("/AP")).get("/N")
    if not isinstance(stream, pypdf.generic.StreamObject):
        return ""
    return " ".join(pypdf.PageObject().extract_xform_text(stream).split())  # type: ignore[arg-type]


def _inherit_entries(widget: Entries) -> Entries:
    """Merge a widget's entries over its parent fields', and add the nearest `name`."""
    field, parent = widget, widget
    for _ in range(MAX_FIELD_DEPTH):
        parent = _resolve(parent.get("/Parent"))
        field = parent | field
    # Adobe's designer numbers each name, as in `Surname[0]`.
    return field | {"name": _text(field.get("/T")).removesuffix("[0]")}


def _resolve(dictionary: Any) -> Entries:
    """Follow a dictionary's indirect references. Any other value gives an empty one."""
    from pypdf.generic import is_null_or_none

    if dictionary is None or not isinstance(dictionary := dictionary.get_object(), dict):
        return {}
    return {key: v.get_object() for key, v in dictionary.items() if not is_null_or_none(v)}


def _text(value: Any) -> str:
    """Decode a PDF string, name or stream."""
    from pypdf import generic

    value = value.get_object() if isinstance(value, generic.IndirectObject) else value
    if isinstance(value, generic.StreamObject):
        value = generic.create_string_object(value.get_data())
    if isinstance(value, generic.NameObject):
        return value[1:]
    if isinstance(value, generic.TextStringObject):
        value = value.original_bytes if value.startswith("ï»¿") else value
    if isinstance(value, bytes):
        value = value.decode("utf-8-sig", "replace")
    return str(value).strip() if isinstance(value, str | int | float) else ""


def _strip_tags(rich_text: Any) -> str:
    import html

    return html.unescape(re.sub("<[^<>]*>", "", _text(rich_text).replace("</p>", "\n"))).strip()


def _box(points: Any) -> Box:
    """Compute the bounding box of points that are given as x and y in turn."""
    numbers = [float(number.get_object()) for number in points]
    xs, ys = numbers[::2], numbers[1::2]
    return Box(min(xs), min(ys), max(xs), max(ys))
