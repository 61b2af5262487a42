"""Detect a file's format from its content."""

import re
from enum import Enum
from pathlib import PurePath
from typing import BinaryIO

from msgspec import Struct

# The format is detected from this many leading bytes, as git detects a binary file.
HEAD_BYTES = 8000
ZIP, OLE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"


class Readable(Enum):
    PDF = "a PDF"
    WORD = "a Word file"
    WORKBOOK = "a workbook"


class Unreadable(Struct, frozen=True):
    """A kind of document that has no reader, with the next step."""

    description: str
    hint: str = "save it as .docx or PDF"


AS_PDF, AS_XLSX = "export it as PDF", "save it as .xlsx"
DAMAGED_HINT = "download or export it again, whole"
OPEN_DOCUMENT = b"application/vnd.oasis.opendocument."

# Keyed by the start of the ZIP member `mimetype`.
ZIP_TYPES: dict[bytes, Readable | Unreadable] = {
    OPEN_DOCUMENT + b"spreadsheet": Readable.WORKBOOK,
    OPEN_DOCUMENT + b"text": Unreadable("an OpenDocument text"),
    OPEN_DOCUMENT: Unreadable("an OpenDocument presentation or drawing", AS_PDF),
    b"application/epub": Unreadable("an EPUB book", "convert it to text (pandoc does)"),
}
# Keyed by a pattern for a ZIP member's name.
ZIP_MEMBERS: dict[str, Readable | Unreadable] = {
    r"word/document\d*\.xml": Readable.WORD,
    r"(.*/)?workbook\d*\.(xml|bin)": Readable.WORKBOOK,
    r"ppt/presentation\.xml": Unreadable("a PowerPoint presentation", AS_PDF),
    r"visio/document\.xml": Unreadable("a Visio drawing", AS_PDF),
    r".*\.fdseq": Unreadable("an XPS document", AS_PDF),
    r"Index/Document\.iwa|([^/]*/)?Index\.zip|buildVersionHistory\.plist": Unreadable(
        "a Pages, Numbers or Keynote file", "export it as .docx, .xlsx or PDF"
    ),
}
# Keyed by an OLE stream's name.
OLE_STREAMS: dict[str, Readable | Unreadable] = {
    "EncryptedPackage": Unreadable("an Office file locked with a password", "save it without one"),
    "WordDocument": Unreadable("a Word 97-2003 file"),
    "Workbook": Readable.WORKBOOK,
    "Book": Readable.WORKBOOK,
    "PowerPoint Document": Unreadable("a PowerPoint presentation", AS_PDF),
    "__properties_version1.0": Unreadable("an Outlook message", "save it as text or PDF"),
}
# Documents that are stored as text, whose markup must not be mistaken for their content.
PROLOG = rb"(?:<\?[^>]*>\s*)*"
MARKUP = {
    rb"\{\\rtf\d": Unreadable("an RTF file"),
    rb"%!PS-Adobe-\d\.\d\s*[\r\n]": Unreadable("a PostScript file", "convert it with ps2pdf"),
    PROLOG + rb"<\?mso-application progid=.Excel": Unreadable("an XML spreadsheet", AS_XLSX),
    PROLOG + rb"(<\?mso-application |<w:wordDocument|<pkg:package)": Unreadable(
        "an Office XML file"
    ),
    PROLOG + rb"<office:document\s": Unreadable("a flat OpenDocument file", AS_PDF),
}
# Files with these suffixes are never text. One that is text is probably a failed download.
BINARY_SUFFIXES = {
    ".pdf": "a PDF",
    **dict.fromkeys([".docx", ".docm", ".dotx", ".odt"], "a document"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".ods"], "a workbook"),
    **dict.fromkeys([".pptx", ".ppt", ".odp"], "a presentation"),
}
# Web applications export HTML under these names. Plain text under them is read as it is.
WEB_EXPORT_SUFFIXES = {".doc", ".xls", ".mht", ".mhtml"}
WEB_PAGE = re.compile(
    rb"<(!doctype|html|head|body|meta|table|\?xml)|(?s:.*)^mime-version:", re.I | re.M
)

PDF_HEADER = re.compile(rb"%PDF-\d\.\d")
# Writers put this comment after the header so that programs take the file for binary.
PDF_BINARY_MARK = re.compile(rb"\s*%[\x80-\xff]{4}")
PDF_FIRST_OBJECT = re.compile(rb"\s*+(?:%[^\r\n]*+\s*+)*+\d+\s+\d+\s+obj")


def may_be_document(data: bytes, name: str) -> bool:
    """Whether a file may be a document. This opens no archive, so it is safe and quick."""
    return data.startswith((ZIP, OLE)) or _flat_format(data, name) is not None


def detect_format(file: BinaryIO, name: str) -> Readable | Unreadable | None:
    """Detect a document's format. Plain text and other binary files give None."""
    head = file.read(HEAD_BYTES)
    if head.startswith(ZIP):
        found = _zip_format(file)
    elif head.startswith(OLE):
        found = _ole_format(file)
    else:
        return _flat_format(head + file.read(), name)
    return found or _suffix_mismatch(head, name)


def find_pdf_start(data: bytes, name: str = "") -> int | None:
    """Find the PDF header's offset, after any junk. Text that only mentions one gives None."""
    head = data[:HEAD_BYTES]
    is_archive = head.startswith(ZIP) or head[257:262] == b"ustar"
    if is_archive or not (header := PDF_HEADER.search(head)):
        return None
    before, after = _strip_bom(head[: header.start()]), head[header.end() :]
    has_objects = bool(PDF_FIRST_OBJECT.match(after))
    is_binary = bool(PDF_BINARY_MARK.match(after)) or b"\0" in after
    if name.lower().endswith(".pdf"):
        found = not before or has_objects
    elif before:
        found = has_objects and (is_binary or data[-1024:].rstrip().endswith(b"%%EOF"))
    else:
        found = has_objects or is_binary or not after.strip() or b"endobj" in after
    return header.start() if found else None


def _flat_format(data: bytes, name: str) -> Readable | Unreadable | None:
    if find_pdf_start(data, name) is not None:
        return Readable.PDF
    head = _strip_bom(data[:HEAD_BYTES])
    for pattern, found in MARKUP.items():
        if re.match(pattern, head):
            return found
    return _suffix_mismatch(head, name)


def _suffix_mismatch(head: bytes, name: str) -> Unreadable | None:
    """Describe a file whose suffix promises a document that its content is not."""
    suffix = PurePath(name).suffix.lower()
    if suffix in WEB_EXPORT_SUFFIXES and WEB_PAGE.match(head):
        return Unreadable("a saved web page", "open it, and save it as .docx, .xlsx or PDF")
    if promised := BINARY_SUFFIXES.get(suffix):
        found = "a web page, not" if WEB_PAGE.match(head) else "damaged, or is not"
        return Unreadable(f"{found} {promised}", DAMAGED_HINT)
    return None


def _strip_bom(head: bytes) -> bytes:
    return head.lstrip().removeprefix(b"\xef\xbb\xbf").lstrip()


def _zip_format(file: BinaryIO) -> Readable | Unreadable | None:
    import zipfile

    try:
        with zipfile.ZipFile(file) as archive:
            members = [member.replace("\\", "/") for member in archive.namelist()]
            mimetype = archive.open("mimetype").read(100) if "mimetype" in members else b""
    except Exception:  # A damaged archive raises errors of many kinds.
        return None
    for start, found in ZIP_TYPES.items():
        if mimetype.startswith(start):
            return found
    for pattern, found in ZIP_MEMBERS.items():
        if any(re.fullmatch(pattern, member, re.I) for member in members):
            return found
    return None


def _ole_format(file: BinaryIO) -> Readable | Unreadable | None:
    import olefile

    try:
        container = olefile.OleFileIO(file)
    except Exception:  # A damaged container raises errors of many kinds.
        return Unreadable("a damaged Office file", DAMAGED_HINT)
    return next((found for name, found in OLE_STREAMS.items() if container.exists(name)), None)
