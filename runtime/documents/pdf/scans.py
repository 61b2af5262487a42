"""Tell a blank page from a scanned one, and a scan from a picture, by looking at the page."""

from enum import Enum, auto
from typing import TYPE_CHECKING

import pypdfium2 as pdfium
from pypdfium2 import raw

from fireside.runtime.documents.pdf.page import Box, PageText

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Scanners, courts and signing services stamp up to a few lines on a scan.
MAX_STAMP_CHARACTERS = 400
# Less than this, in small print, is a page's number rather than a picture's caption or title.
MIN_CAPTION_CHARACTERS = 30
MIN_TITLE_POINTS = 20
# Of the page's area. A scan that is pasted into a document lies within its margins.
MIN_SCAN_SHARE = 0.55
# A smaller image under a heading is not searched for writing.
MIN_EXCERPT_SHARE = 0.2
# The longer side of the page as it is looked at, and sizes on that scale.
PIXELS = 1000
LINE_PIXELS = range(4, 30)
STRIP_PIXELS = 120
MIN_LINES = 5
MIN_INK_PIXELS = 50
# Writing leaves most of the paper bare, and a photograph does not.
MAX_INK_SHARE = 0.25
# Of 255 levels of grey.
MIN_INK_CONTRAST = 50
MIN_PAPER_LEVEL = 245


class PageImage(Enum):
    WRITING = auto()
    PICTURE = auto()


def drawing_of(page: pdfium.PdfPage, text: PageText) -> PageImage | None:
    """What the page shows in place of text. None if it is blank, or its text speaks for it."""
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

    grey = _without_text(page, boxes, draw_annotations)
    paper = np.median(grey)
    ink = np.abs(grey - paper) > MIN_INK_CONTRAST
    if ink.mean() < MAX_INK_SHARE and max(_count_lines(ink), _count_lines(ink.T)) >= MIN_LINES:
        return PageImage.WRITING if is_filled or not boxes else PageImage.PICTURE
    is_titled = any(box.height >= MIN_TITLE_POINTS for box in boxes)
    if is_captioned or is_titled or (boxes and not is_filled):
        return None
    if not image_share:
        # Rules and borders leave a page blank.
        ink = ink[np.ix_(ink.mean(axis=1) < 0.5, ink.mean(axis=0) < 0.5)]
    is_blank = ink.sum() < MIN_INK_PIXELS and (paper >= MIN_PAPER_LEVEL or not is_filled)
    return None if is_blank else PageImage.PICTURE


def _image_share(page: pdfium.PdfPage, objects: list[pdfium.PdfObject]) -> float:
    """The area of the images over the page's. A scan may come in strips."""
    area = 0.0
    for item in objects:
        if item.type == raw.FPDF_PAGEOBJ_IMAGE:
            matrix = item.get_matrix()
            while item := item.container:
                matrix = matrix.multiply(item.get_matrix())
            area += abs(matrix.a * matrix.d - matrix.b * matrix.c)
    return area / float(page.get_width() * page.get_height())


def _without_text(
    page: pdfium.PdfPage, boxes: list[Box], draw_annotations: bool
) -> "NDArray[np.int16]":
    """The page in grey, with paper wherever there is text, which OCR lays over what it read."""
    import numpy as np

    bitmap = page.render(
        PIXELS / max(page.get_size()), grayscale=True, draw_annots=draw_annotations
    )
    grey: NDArray[np.int16] = bitmap.to_numpy().astype(np.int16).reshape(bitmap.height, -1)
    paper, to_bitmap = np.median(grey), bitmap.get_posconv(page).to_bitmap
    for box in boxes:
        columns, rows = zip(to_bitmap(*box[:2]), to_bitmap(*box[2:]), strict=True)
        top, left = max(min(rows) - 2, 0), max(min(columns) - 2, 0)
        grey[top : max(*rows, 0) + 2, left : max(*columns, 0) + 2] = paper
    return grey


def _count_lines(ink: "NDArray[np.bool_]") -> int:
    """The most lines of writing in any vertical strip. Narrow strips allow for a skewed scan."""
    import numpy as np

    most = 0
    for left in range(0, ink.shape[1], STRIP_PIXELS // 2):
        # A row that runs through letters keeps changing between ink and paper, unlike a rule.
        changes = np.diff(ink[:, left : left + STRIP_PIXELS], axis=1).sum(axis=1)
        edges = np.flatnonzero(np.diff(changes > 6, prepend=False, append=False))
        lines = [
            (top, bottom)
            for top, bottom in edges.reshape(-1, 2)
            if bottom - top in LINE_PIXELS and changes[top:bottom].max() > 16
        ]
        most = max(most, len(lines))
    return most
