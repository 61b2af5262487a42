"""Extract a PDF's text page by page, with its form values, comments and attachments."""

import re
from contextlib import closing
from itertools import groupby

import pypdfium2 as pdfium
from pypdfium2 import raw

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.documents.extract import Extract, Omission, ReadEmbedded, are_illustrations
from fireside.runtime.documents.formats import DAMAGED_HINT
from fireside.runtime.documents.pdf.annotations import Annotations
from fireside.runtime.documents.pdf.layout import mark_layout
from fireside.runtime.documents.pdf.page import PageText
from fireside.runtime.documents.pdf.scans import Unread, find_unread

MAX_PAGES = 10_000
MAX_RANGES_SHOWN = 10
OCR_HINT = "add text with OCR (ocrmypdf --force-ocr)"


def read_pdf(data: bytes, name: str, read_embedded: ReadEmbedded) -> Extract:
    with closing(_open(data, name)) as document:
        annotations = Annotations(document)
        _check_readable(document, annotations, name)
        pages = [_read_page(document, index, annotations) for index in range(len(document))]
        attachments = [read_embedded(*file) for file in annotations.attached_files()]

    omissions = _list_omissions([unread for _, unread in pages], name)
    if not attachments and not any(text for text, _ in pages):
        if any(unread is Unread.GARBLED for _, unread in pages):
            raise InvalidRequest(
                f"{name} has fonts that do not say what letters they draw", OCR_HINT
            )
        if omissions:
            raise InvalidRequest(
                f"{name} has no text, so it is probably a scan",
                "add text with OCR (ocrmypdf), or give its pages as pictures to a model that sees",
            )
        raise InvalidRequest(f"{name} has only blank pages", "export it again")

    parts = []
    for number, (text, unread) in enumerate(pages, 1):
        # Page numbers let a model say where it found something.
        heading = f"[page {number}]" if len(pages) > 1 else ""
        if text or unread:
            parts.append("\n".join(filter(None, [heading, unread and unread.value, text])))
    for attachment in attachments:
        parts.append(attachment.text)
        omissions += attachment.omissions
    return Extract("\n\n".join(parts), omissions)


def _open(data: bytes, name: str) -> pdfium.PdfDocument:
    damaged = InvalidRequest(f"{name} is a damaged PDF", DAMAGED_HINT)
    # PDFium silently recovers part of a truncated file: some pages, or a form before it was filled.
    end = data.rfind(b"%%EOF") if b"%%EOF" in data else max(data.rfind(b"trailer"), 0)
    if re.compile(rb"\d \d+ obj\b").search(data, end):
        raise damaged
    try:
        return pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        if error.err_code == raw.FPDF_ERR_PASSWORD:
            raise InvalidRequest(
                f"{name} is locked with a password", "save a copy without one (qpdf --decrypt)"
            ) from None
        if error.err_code == raw.FPDF_ERR_SECURITY:
            raise InvalidRequest(
                f"{name} is locked by rights management", "ask for a copy that is not"
            ) from None
        raise damaged from None


def _check_readable(document: pdfium.PdfDocument, annotations: Annotations, name: str) -> None:
    if len(document) > MAX_PAGES:
        raise InvalidRequest(
            f"{name} has {len(document):,} pages, and the limit is {MAX_PAGES:,}",
            "split it, or pass the pages that matter",
        )
    # The pages of an XFA form hold only a notice to wait, or to install Adobe Reader.
    form = document.get_formtype()
    if form == raw.FORMTYPE_XFA_FULL or (
        form == raw.FORMTYPE_XFA_FOREGROUND and not annotations.has_fields()
    ):
        raise InvalidRequest(
            f"{name} is an XFA form, whose pages are not stored as PDF",
            "open it in Adobe Reader or Firefox, and print it to a PDF",
        )


def _read_page(
    document: pdfium.PdfDocument, index: int, annotations: Annotations
) -> tuple[str, Unread | None]:
    with closing(document[index]) as page:
        text = PageText(page)
        mark_layout(page, text)
        for note in annotations.page_notes(page, index, text):
            text.insert(note)
        return str(text), find_unread(page, text)


def _list_omissions(pages: list[Unread | None], name: str) -> list[Omission]:
    are_figures = are_illustrations(
        pages.count(Unread.IMAGE), len(pages), has_cover=pages[:1] == [Unread.IMAGE]
    )
    causes = {
        Unread.SCAN: "a scan with no text",
        Unread.IMAGE: "a picture with no text",
        Unread.GARBLED: "a font that does not say what letters it draws",
    }
    return [
        Omission(
            f"{name} has {cause} on {_page_ranges(numbers)} of {len(pages):,}",
            OCR_HINT if kind is Unread.GARBLED else "add text with OCR (ocrmypdf --redo-ocr)",
            is_minor=kind is Unread.IMAGE and are_figures,
        )
        for kind, cause in causes.items()
        if (numbers := [number for number, unread in enumerate(pages, 1) if unread is kind])
    ]


def _page_ranges(numbers: list[int]) -> str:
    """Format page numbers as ranges, such as "pages 2, 5-7"."""
    ranges = []
    for _, group in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in group)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    more = " and more" if len(ranges) > MAX_RANGES_SHOWN else ""
    return f"{'pages' if len(numbers) > 1 else 'page'} {', '.join(ranges[:MAX_RANGES_SHOWN])}{more}"
