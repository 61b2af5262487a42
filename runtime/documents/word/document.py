"""Extract the text of a Word file (.docx) as Word shows it, with tracked changes accepted.

The libraries for this format lose or miscount the numbers of lists, by which contracts refer to
their clauses, so the XML is read here.
"""

import io
import re
from collections.abc import Iterator
from zipfile import ZipFile

from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.units import plural
from fireside.runtime.documents.extract import Extract, ReadEmbedded, are_illustrations
from fireside.runtime.documents.office_package import Package, is_on, value
from fireside.runtime.documents.word.part import WordFile, WordPart

IMAGE_MARKER = re.compile(r"\[picture(: [^\]]*)?\]")
CHARACTERS_PER_PAGE = 2000


def read_word(data: bytes, name: str, read_embedded: ReadEmbedded) -> Extract:
    file = WordFile(Package(ZipFile(io.BytesIO(data))), name, read_embedded)
    main = WordPart(file, file.main_path)
    body = main.blocks(main.root)
    if IMAGE_MARKER.search(body) and not IMAGE_MARKER.sub("", body).strip("| \t\n"):
        raise InvalidRequest(
            f"{name} has only pictures, so it is probably a scan",
            "save it as PDF and add text with OCR (ocrmypdf)",
        )
    if count := main.num_page_images:
        pages = len(body) // CHARACTERS_PER_PAGE + count
        file.omit(
            f"{plural(count, 'page-sized picture')}, which may be scanned text",
            "save it as PDF and add text with OCR (ocrmypdf --redo-ocr)",
            is_minor=are_illustrations(count, pages, has_cover=body.startswith("[picture")),
        )
    parts = [
        *_headers_or_footers(file, main, "header"),
        body,
        *_notes(file),
        *_headers_or_footers(file, main, "footer"),
    ]
    if not any(parts):
        raise InvalidRequest(f"{name} has no text", "check that it is the right file")
    return Extract("\n\n".join(filter(None, parts)), list(dict.fromkeys(file.omissions)))


def _headers_or_footers(file: WordFile, main: WordPart, kind: str) -> list[str]:
    """List each distinct header or footer that some page shows, without its logos."""
    has_even_pages = is_on(value(file.xml("settings"), "evenAndOddHeaders"))
    texts = []
    for section in main.root.iter("sectPr"):
        is_shown = {"first": is_on(value(section, "titlePg")), "even": has_even_pages}
        for reference in section.findall(f"{kind}Reference"):
            path = main.target(reference)
            if path in file.package and is_shown.get(reference.get("type", ""), True):
                part = WordPart(file, path)
                texts.append(IMAGE_MARKER.sub("", part.blocks(part.root, "\n")).strip())
    return [f"[{kind}] {text}" for text in dict.fromkeys(texts) if text]


def _notes(file: WordFile) -> Iterator[str]:
    """Yield the footnotes, endnotes and comments that the text refers to."""
    for kind, labels in file.note_labels.items():
        if labels and (path := next(file.package.related(file.main_path, f"{kind}s"), None)):
            part = WordPart(file, path)
            notes = {note.get("id"): note for note in part.root}
            for note_id, label in list(labels.items()):
                if (note := notes.get(note_id)) is not None:
                    author = f"{note.get('author')}: " if note.get("author") else ""
                    yield f"{label} {author}{part.blocks(note)}"
