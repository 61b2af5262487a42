"""The user's message, put together from pictures, files, piped text and the prompt."""

import os
import re
import select
import stat
import sys
from pathlib import Path

from fireside.cli.inputs.files import MAX_BYTES, as_text, read_bytes
from fireside.cli.terminal.output import note, warn
from fireside.runtime.core import pdf
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.units import size
from fireside.templates.conversation import Image

MAX_IMAGE_BYTES = 40 * 10**6
MAX_PDF_BYTES = 500 * 10**6
PICTURES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".avif", ".heic", ".heif")
PATIENCE_SECONDS = 3


def content(*parts: str | Image) -> list[str | Image]:
    """The pictures, then the texts with a blank line between them.

    Callers put the question last, so that another question about one document finds it cached.
    """
    images = [part for part in parts if isinstance(part, Image)]
    text = "\n\n".join(part for part in parts if isinstance(part, str) and part.strip())
    return [*images, text] if text else [*images]


def quote_file(path: Path) -> str:
    if not (text := read_document(path)).strip():
        warn(f"{path} is empty")
    return quoted(path, text)


def quoted(path: Path, text: str) -> str:
    """A file's text under its name, in a fence that nothing in it can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    name = os.fsencode(path).decode(errors="replace")
    return f"{name}:\n{fence}\n{text}\n{fence}"


def read_document(path: Path | None) -> str:
    """The text of a text file or a PDF, or of stdin for None."""
    name = str(path or "stdin")
    limit = MAX_PDF_BYTES if name.lower().endswith(".pdf") else MAX_BYTES
    data = read_bytes(path, limit)
    if not pdf.is_pdf(data):
        return as_text(data[: MAX_BYTES + 1], name).strip("\n")
    if len(data) > limit:
        raise InvalidRequest(f"{name} is larger than {size(limit)}", "split it")
    pages = pdf.pdf_pages(data, name)
    if blank := pages.count(""):
        warn(f"{name} has no text on {blank:,} of its {len(pages):,} pages, which may be scans")
    return pdf.joined(pages)


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in PICTURES


def read_image(path: Path) -> Image:
    data = read_bytes(path, MAX_IMAGE_BYTES)
    if len(data) > MAX_IMAGE_BYTES:
        raise InvalidRequest(f"{path} is larger than {size(MAX_IMAGE_BYTES)}", "scale it down")
    return Image(data)


def stdin_is_terminal() -> bool:
    return os.isatty(0)


def piped_text(has_prompt: bool) -> str:
    """All of stdin, however slow its writer is; nothing if it is a terminal or closed."""
    if sys.stdin is None or stdin_is_terminal():
        return ""
    if not select.select([0], [], [], PATIENCE_SECONDS)[0]:
        note("waiting for input on stdin; pass --no-stdin to go on without it")
    text = read_document(None)
    # cron, CI and `< /dev/null` give a device, which was never meant as input.
    if has_prompt and not text.strip() and not stat.S_ISCHR(os.fstat(0).st_mode):
        warn("the piped input is empty, so only the prompt is sent (--no-stdin ignores stdin)")
    return text
