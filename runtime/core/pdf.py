"""The text of a PDF."""

from contextlib import closing

from fireside.runtime.core.errors import InvalidRequest

MAX_PAGES = 10_000


def is_pdf(data: bytes) -> bool:
    return data.startswith(b"%PDF-")


def pdf_text(data: bytes, name: str) -> str:
    return joined(pdf_pages(data, name))


def joined(pages: list[str]) -> str:
    """The pages as one text. Their numbers let a model say where it found something."""
    if len(pages) == 1:
        return pages[0]
    return "\n\n".join(f"[page {number}]\n{text}" for number, text in enumerate(pages, 1) if text)


def pdf_pages(data: bytes, name: str) -> list[str]:
    """The text of each page, which is empty for a scanned one. PDFium is not thread-safe."""
    import pypdfium2 as pdfium

    try:
        with closing(pdfium.PdfDocument(data)) as document:
            if len(document) > MAX_PAGES:
                raise InvalidRequest(
                    f"{name} has {len(document):,} pages, and the limit is {MAX_PAGES:,}",
                    "split it, or pass the pages that matter",
                )
            pages = []
            for page in document:
                with closing(page):
                    pages.append(_tidy(page.get_textpage().get_text_bounded()))
    except pdfium.PdfiumError as error:
        if error.err_code == pdfium.raw.FPDF_ERR_PASSWORD:
            raise InvalidRequest(
                f"{name} is locked with a password", "save a copy without one (qpdf --decrypt)"
            ) from None
        raise InvalidRequest(
            f"{name} is a damaged PDF", "download or export it again, whole"
        ) from None
    if not any(pages):
        raise InvalidRequest(
            f"{name} has no text, so it is probably a scan",
            "add text with OCR (ocrmypdf), or give its pages as pictures to a model that can see",
        )
    return pages


def _tidy(text: str) -> str:
    # PDFium ends lines as Windows does, and puts U+0002 for a hyphen that breaks a word.
    return text.replace("\r\n", "\n").replace("\x02", "").replace("\0", "").strip()
