"""A file is read as what its content is, or refused by name."""

import io
import struct
import tarfile

import pytest

from fireside.cli.inputs.compose import is_readable
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.documents.formats import OLE, may_be_document
from fireside.runtime.documents.reader import read
from tests.support.documents import archive, docx, paragraph, pdf, workbook

PDF, WORD = pdf("Hello"), docx(paragraph("Hello"))
WEB_PAGE = b"\n<!DOCTYPE html><html><body>Sign in</body></html>"


def ole(stream):
    """Office's older container, with one empty stream: a header, an index and a directory."""

    def entry(name, kind, child):
        name = f"{name}\0".encode("utf-16-le")
        return struct.pack("<64sHBBiii36xiQ", name, len(name), kind, 1, -1, -1, child, -2, 0)

    header = struct.pack(
        "<8s16x5H10x2I4xIiIiIi", OLE, 62, 3, 0xFFFE, 9, 6, 1, 1, 4096, -2, 0, -2, 0, 0
    )
    index, directory = struct.pack("<2i", -3, -2), entry("Root Entry", 5, 1) + entry(stream, 2, -1)
    return header.ljust(512, b"\xff") + index.ljust(512, b"\xff") + directory.ljust(512, b"\0")


def tar(data):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tape:
        (member := tarfile.TarInfo("a.pdf")).size = len(data)
        tape.addfile(member, io.BytesIO(data))
    return file.getvalue()


@pytest.mark.parametrize("name", ["f.pdf", "f.docx", "f.txt", "stdin"])
@pytest.mark.parametrize(
    "data",
    [
        *[PDF, WORD, workbook(Sheet=[["Hello"]]), PDF + b"\0" * 2000, PDF + b"<html>object</html>"],
        *[junk + PDF for junk in (b"\r\n", b"\xef\xbb\xbf", b"HTTP/1.1 200 OK\r\n" * 99)],
    ],
    ids=range(8),
)
def test_the_content_decides_whatever_the_name(data, name):
    assert may_be_document(data, name)
    assert read(data, name).text.removeprefix("## Sheet\n") == "Hello"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.md", "A PDF begins with %PDF-1.7 and ends with %%EOF"),
        ("a.md", "%PDF-1.7 is how a PDF begins."),
        ("a.md", "An example:\n```\n%PDF-1.4\n1 0 obj\n<< >>\nendobj\n%%EOF\n```\n"),
        ("a.md", "RTF begins with {\\rtf1, and a ZIP with PK."),
        ("a.html", WEB_PAGE.decode()),
        ("a.xml", '<?xml version="1.0"?><a/>'),
        ("README.doc", "Plain text"),
    ],
)
def test_text_that_mentions_a_format_is_text(name, text):
    assert not may_be_document(text.encode(), name)
    assert read(text.encode(), name).text == text


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("f.doc", ole("WordDocument"), "Word 97-2003 file; save it as .docx"),
        ("f.docx", ole("EncryptedPackage"), "locked with a password"),
        ("f", ole("PowerPoint Document"), "PowerPoint"),
        ("f.doc", rb"{\rtf1\ansi Hello}", "RTF"),
        ("f", archive({"mimetype": "application/vnd.oasis.opendocument.text"}), "OpenDocument"),
        ("f", archive({"ppt/presentation.xml": ""}), "PowerPoint presentation; export it as PDF"),
        ("f.pages", archive({"Index/Document.iwa": ""}), "Pages"),
        ("f.xml", b'<?xml version="1.0"?>\n<?mso-application progid="Word.Document"?>', "Office"),
        ("f.doc", b"Date: Mon\nMIME-Version: 1.0\n\n<html>", "saved web page"),
        ("f.xls", b"<table><tr><td>1", "saved web page"),
        ("f.PDF", WEB_PAGE, "a web page, not a PDF; download"),
        ("f.pdf", b'{"error": "not found"}', "damaged, or is not a PDF"),
        ("f.pdf", b"", "damaged, or is not a PDF"),
        ("f.docx", WORD[:-30], "damaged"),
    ],
    ids=range(14),
)
def test_a_document_with_no_reader_is_refused_by_name_even_in_a_folder(
    tmp_path, name, data, message
):
    with pytest.raises(InvalidRequest, match=message):
        read(data, name)
    (tmp_path / name).write_bytes(data)
    assert may_be_document(data, name) and is_readable(tmp_path / name)


@pytest.mark.parametrize(
    "data",
    [b"\x7fELF\2\1\1\0\0\0\xff\xfe\x03", archive({"a.pdf": PDF}), tar(PDF), ole("Catalog")],
    ids=range(4),
)
def test_other_binary_files_are_refused(tmp_path, data):
    with pytest.raises(InvalidRequest, match="is binary"):
        read(data, "f")
    (tmp_path / "f").write_bytes(data)
    assert not is_readable(tmp_path / "f")
