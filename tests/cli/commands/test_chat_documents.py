"""`fireside chat` on several files, folders and PDFs, and on more text than the context holds."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from fireside.cli.history import chats
from tests.conftest import FIRESIDE, fireside
from tests.support.documents import PdfBuilder, docx, line, paragraph, pdf, workbook
from tests.support.processes import needs_git
from tests.support.shell import shared_home
from tests.support.terminal import Terminal

FILLER = "Nothing of note is on this line.\n"
LONG = FILLER * 60 + "@needle\n" + FILLER * 30


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    model = {"script": ["Hel", "lo"], "cues": {"@needle": ["Seen"]}, "context": 1024}
    with shared_home(tmp_path_factory, m=model) as folder:
        yield folder


@pytest.fixture(autouse=True)
def notes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes").mkdir()
    for name in "abc":
        Path(f"notes/{name}.md").write_text(f"Note {name}\n")


def chat(*args, input=""):
    flags = [] if input else ["--no-stdin"]
    return fireside("chat", "t/m", "--save", *args, *flags, input=input)


def sent():
    return chats.last().messages[0].text


@pytest.mark.parametrize(
    "paths", [["notes/a.md", "notes/b.md", "notes/c.md"], ["notes/*.md"], ["notes", "notes/b.md"]]
)
def test_every_note_is_attached_once(paths):
    assert chat("-f", *paths, "What is the password?").returncode == 0
    quoted = [f"notes{os.sep}{name}.md:\n```\nNote {name}\n```" for name in "abc"]
    assert sent() == "\n\n".join([*quoted, "What is the password?"])


@needs_git
def test_a_folder_says_what_it_took_and_what_it_left():
    for name, data in (
        (".gitignore", b"b.md"),
        (".env", b"key"),
        ("x.bin", b"\0"),
        ("s.pdf", pdf("")),
    ):
        Path("notes", name).write_bytes(data)
    refused = chat("-f", "notes", "Well?")
    assert refused.returncode == 2 and "s.pdf has no text" in refused.stderr
    done = chat("--truncate", "-f", "notes", "Well?")
    assert re.findall(r"notes/(.*):", sent()) == ["a.md", "c.md"]
    assert re.search(r"took 2 files, \d+ tokens \(a.md, c.md\); .* binary: x.bin", done.stderr)
    assert "s.pdf has no text, so it is probably a scan; it is left out" in done.stderr


def test_a_pdf_with_a_scanned_page_is_refused_unless_that_may_be_left_out():
    Path("r.pdf").write_bytes(pdf("Café", "", "The end"))
    refused = chat("-f", "r.pdf", "Well?")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "no text on page 2 of 3" in refused.stderr and "--truncate" in refused.stderr
    assert "no text on page 2 of 3" in chat("--truncate", "-f", "r.pdf", "Well?").stderr
    assert "Café\n\n[page 2]\n[This page is a scan, which was not read.]\n\n[page 3]" in sent()


def test_a_folder_gives_its_word_files_and_workbooks_but_not_their_lock_files():
    Path("notes/w.docx").write_bytes(docx(paragraph("In Word")))
    Path("notes/~$w.docx").write_bytes(b"\3Ada\0\0")
    Path("notes/x.xlsx").write_bytes(workbook(Sheet=[["In Excel"]]))
    assert chat("-f", "notes", "Well?").returncode == 0
    assert "w.docx:\n```\nIn Word\n```" in sent() and "In Excel" in sent()


@pytest.mark.parametrize(
    "data", [b"\n" + pdf("Piped"), docx(paragraph("Piped"))], ids=["pdf", "docx"]
)
def test_a_document_can_be_piped(data):
    subprocess.run([FIRESIDE, "chat", "t/m", "--save", "Well?"], input=data, check=True)
    assert sent() == "Piped\n\nWell?"


def test_a_small_pdf_that_would_take_gigabytes_is_refused():
    Path("big.pdf").write_bytes(PdfBuilder().page(line("a") * 3_000_000).build())
    done = chat("-f", "big.pdf", "Well?")
    assert done.returncode == 2 and "big.pdf takes more than" in done.stderr


@pytest.mark.parametrize(
    ("path", "data", "message"),
    [
        ("scan.pdf", pdf(""), "probably a scan"),
        ("cut.pdf", pdf("x")[:60], "damaged PDF"),
        ("notes/*.txt", None, "no text file matches"),
    ],
    ids=["scan", "cut", "glob"],
)
def test_a_document_with_nothing_to_read_is_refused(path, data, message):
    if data:
        Path(path).write_bytes(data)
    done = chat("-f", path, "Well?")
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


def test_text_from_powershell_and_excel_is_read():
    for encoding in "utf-16", "cp1252":
        Path(encoding).write_text("Renée paid 5 €\r\n", encoding)
    done = chat("-f", "utf-16", "cp1252", "How much?")
    assert sent().count("```\nRenée paid 5 €\n```") == 2
    assert done.stderr == "cp1252 is not UTF-8, and is read as Windows-1252\n"


def test_a_short_western_text_is_never_misread():
    Path("short.txt").write_text("Zoë paid 5 €\r\n", "cp1252")
    done = chat("-f", "short.txt", "Who paid?")
    assert "--encoding" in done.stderr if done.returncode else "Zoë paid 5 €" in sent()


def test_input_that_does_not_fit_is_refused_and_can_be_read_in_parts():
    refused = chat("Where is it?", input=LONG)
    assert refused.returncode == 1 and "--in-parts" in refused.stderr
    done = chat("Where is it?", "--in-parts", "--choices", "here,there", input=LONG)
    assert done.stdout in ("here\n", "there\n")
    answers = re.findall(r"Answer from part \d+:\n(\w+)", sent())
    assert f"read in {len(answers)} parts" in done.stderr
    assert answers.count("Seen") == 1 and answers[0] == answers[-1] == "Hello"
    assert sent().endswith("Where is it?")


def test_input_that_fits_is_asked_whole():
    assert chat("Where is it?", "--in-parts", input="@needle").stdout == "Seen\n"
    assert sent() == "@needle\n\nWhere is it?"


def test_answers_that_do_not_fit_are_combined_in_rounds_and_leave_a_clean_screen():
    Path("long.txt").write_text(LONG * 8)
    with Terminal([FIRESIDE, "chat", "t/m", "-f", "long.txt", "--in-parts", "Where?"]) as terminal:
        assert terminal.wait() == 0
        first, second, answer = terminal.text.strip().splitlines()
    assert "the input is read in" in first and "their answers are read in" in second
    assert answer == "Hello"
