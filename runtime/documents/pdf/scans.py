"""Render a page to tell whether it is blank, scanned text or another image."""

from enum import Enum
from typing import TYPE_CHECKING

import pypdfium2 as pdfium
from pypdfium2 import raw

from fireside.runtime.documents.pdf.page import Box, PageText

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Scanners, courts and signing services stamp up to a few lines on a scan.
MAX_STAMP_CHARACTERS = 400
# Less text than this, in small print, is a page number rather than an image's caption or title.
MIN_CAPTION_CHARACTERS = 30
MIN_TITLE_PT = 20
# The share of the page that a scan covers. One pasted into a document lies within the margins.
MIN_SCAN_SHARE = 0.55
# A captioned image that covers less of the page is not searched for writing.
MIN_EXCERPT_SHARE = 0.2
# The longer side of the rendered page, and sizes on that scale.
RENDER_PIXELS = 1000
LINE_PIXELS = range(4, 30)
STRIP_PIXELS = 120
MIN_LINES = 5
MIN_INK_PIXELS = 50
# Writing leaves most of the paper bare, and a photograph does not.
MAX_INK_SHARE = 0.25
# These are grey levels, from 0 to 255.
MIN_INK_CONTRAST = 50
MIN_PAPER_LEVEL = 245


class Unread(Enum):
    """Why part of a page was not read. Each value is the marker that says so in the text."""

    SCAN = "[This page is a scan, which was not read.]"
    IMAGE = "[This page has a picture, which was not read.]"
    GARBLED = "[Text on this page could not be read.]"


def find_unread(page: pdfium.PdfPage, text: PageText) -> Unread | None:
    """Find what a page shows that its text lacks. None if it is blank, or its text suffices."""
    if text.is_garbled:
        return Unread.GARBLED
    if len(text.visible) > MAX_STAMP_CHARACTERS or 0 in page.get_size():
        return None
    objects = list(page.get_objects())
    boxes = [text.box(index) for index in text.visible]
    image_share = _image_share(page, objects)
    is_filled = image_share > MIN_SCAN_SHARE
    is_captioned = len(boxes) >= MIN_CAPTION_CHARACTERS
    is_all_text = boxes and all(item.type == raw.FPDF_PAGEOBJ_TEXT for item in objects)
    # A page with no text may have been written on with a pen, whose strokes are annotations.
    draw_annotations = not str(text) and raw.FPDFPage_GetAnnotCount(page) > 0
    is_small_figure = is_captioned and image_share < MIN_EXCERPT_SHARE
    if not (objects or draw_annotations) or is_all_text or is_small_figure:
        return None
    import numpy as np

    grey = _render_without_text(page, boxes, draw_annotations)
    paper = np.median(grey)
    ink = np.abs(grey - paper) > MIN_INK_CONTRAST
    if ink.mean() < MAX_INK_SHARE and max(_count_lines(ink), _count_lines(ink.T)) >= MIN_LINES:
        return Unread.SCAN if is_filled or not boxes else Unread.IMAGE
    is_titled = any(box.height >= MIN_TITLE_PT for box in boxes)
    if is_captioned or is_titled or (boxes and not is_filled):
        return None
    if not image_share:
        # Rules and borders leave a page blank.
        ink = ink[np.ix_(ink.mean(axis=1) < 0.5, ink.mean(axis=0) < 0.5)]
    is_blank = ink.sum() < MIN_INK_PIXELS and (paper >= MIN_PAPER_LEVEL or not is_filled)
    return None if is_blank else Unread.IMAGE


def _image_share(page: pdfium.PdfPage, objects: list[pdfium.PdfObject]) -> float:
    """Compute the share of the page that images cover. A scan may come in several strips."""
    area = 0.0
    for item in objects:
        if item.type == raw.FPDF_PAGEOBJ_IMAGE:
            matrix = item.get_matrix()
            while item := item.container:
                matrix = matrix.multiply(item.get_matrix())
            area += abs(matrix.a * matrix.d - matrix.b * matrix.c)
    return area / float(page.get_width() * page.get_height())


def _render_without_text(
    page: pdfium.PdfPage, boxes: list[Box], draw_annotations: bool
) -> "NDArray[np.int16]":
    """Render the page in grey, and erase its text, which OCR lays over the words it read."""
    import numpy as np

    bitmap = page.render(
        RENDER_PIXELS / max(page.get_size()), grayscale=True, draw_annots=draw_annotations
    )
    grey: NDArray[np.int16] = bitmap.to_numpy().astype(np.int16).reshape(bitmap.height, -1)
    paper, to_bitmap = np.median(grey), bitmap.get_posconv(page).to_bitmap
    for box in boxes:
        columns, rows = zip(to_bitmap(*box[:2]), to_bitmap(*box[2:]), strict=True)
        top, left = max(min(rows) - 2, 0), max(min(columns) - 2, 0)
        grey[top : max(*rows, 0) + 2, left : max(*columns, 0) + 2] = paper
    return grey


def _count_lines(ink: "NDArray[np.bool_]") -> int:
    """Count the lines of writing in the fullest vertical strip. Strips allow for skew."""
    import numpy as np

    max_lines = 0
    for left in range(0, ink.shape[1], STRIP_PIXELS // 2):
        # A row that runs through letters keeps changing between ink and paper, unlike a rule.
        changes = np.diff(ink[:, left : left + STRIP_PIXELS], axis=1).sum(axis=1)
        edges = np.flatnonzero(np.diff(changes > 6, prepend=False, append=False))
        lines = [
            (top, bottom)
            for top, bottom in edges.reshape(-1, 2)
            if bottom - top in LINE_PIXELS and changes[top:bottom].max() > 16
        ]
        max_lines = max(max_lines, len(lines))
    return max_lines
