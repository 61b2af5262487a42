"""Tell a blank page from a scanned one, and a scan from a picture, by looking at the page."""

from enum import Enum, auto
from typing import TYPE_CHECKING

import pypdfium2 as pdfium
from pypdfium2 import raw

from fireside.runtime.documents.pdf_page import Box, PageText

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Scanners, courts and signing services stamp up to a few lines on a scan.
MAX_STAMP_CHARACTERS = 400
# Less than this, in small print, is a page's number rather than a picture's caption or title.
MIN_CAPTION_CHARACTERS = 30
MIN_TITLE_POINTS = 20
# The longer side of the page as it is looked at, and sizes on that scale.
PIXELS = 1000
LINE_PIXELS = range(4, 30)
STRIP_PIXELS = 120
MIN_LINES = 5
MIN_INK_PIXELS = 50
# Of 255 levels of grey.
MIN_INK_CONTRAST = 50
MIN_PAPER_LEVEL = 245


class Drawing(Enum):
    WRITING = auto()
    PICTURE = auto()


def drawing_of(page: pdfium.PdfPage, text: PageText) -> Drawing | None:
    """What the page shows in place of text. None if it is blank, or its text speaks for it."""
    if len(text.visible) > MAX_STAMP_CHARACTERS:
        return None
    objects = [item for item in page.get_objects() if item.type != raw.FPDF_PAGEOBJ_TEXT]
    if not objects:
        return None
    import numpy as np

    boxes = [text.box(index) for index in text.visible]
    grey = _without_text(page, boxes)
    paper = np.median(grey)
    ink = np.abs(grey - paper) > MIN_INK_CONTRAST
    if _count_lines(ink) >= MIN_LINES or _count_lines(ink.T) >= MIN_LINES:
        return Drawing.WRITING
    has_caption = len(boxes) >= MIN_CAPTION_CHARACTERS
    if has_caption or any(box.height >= MIN_TITLE_POINTS for box in boxes):
        return None
    has_image = any(item.type == raw.FPDF_PAGEOBJ_IMAGE for item in objects)
    if boxes and not (has_image and _image_share(page, objects) > 0.5):
        return None
    is_blank = ink.sum() < MIN_INK_PIXELS and (paper >= MIN_PAPER_LEVEL or not has_image)
    return None if is_blank else Drawing.PICTURE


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


def _without_text(page: pdfium.PdfPage, boxes: list[Box]) -> "NDArray[np.int16]":
    """The page in grey, with paper wherever there is text, which OCR lays over what it read."""
    import numpy as np

    bitmap = page.render(PIXELS / max(page.get_size()), grayscale=True, draw_annots=False)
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
