"""The user's message, put together from pictures, files, piped text and the prompt."""

import os
import re
import select
import stat
import sys
from pathlib import Path

from fireside.cli.output import note, read_text, reading, warn
from fireside.runtime.errors import InvalidRequest
from fireside.runtime.units import size
from fireside.templates.messages import Image

MAX_IMAGE_BYTES = 40 * 10**6
PATIENCE_SECONDS = 3


def content(*parts: str | Image) -> list[str | Image]:
    """The pictures, then the texts with a blank line between them.

    Callers put the question last, so that another question about one document finds it cached.
    """
    images = [part for part in parts if isinstance(part, Image)]
    text = "\n\n".join(part for part in parts if isinstance(part, str) and part.strip())
    return [*images, text] if text else [*images]


def attachments(files: list[Path] | None, images: list[Path] | None) -> list[str | Image]:
    return [*map(read_image, images or []), *map(quote_file, files or [])]


def quote_file(path: Path) -> str:
    """A text file under its name, in a fence that nothing in it can close."""
    text = read_text(path).strip("\n")
    if not text.strip():
        warn(f"{path} is empty")
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{path}:\n{fence}\n{text}\n{fence}"


def read_image(path: Path) -> Image:
    with reading(path), path.open("rb") as file:
        data = file.read(MAX_IMAGE_BYTES + 1)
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
    text = read_text(None).strip("\n")
    # cron, CI and `< /dev/null` give a device, which was never meant as input.
    if has_prompt and not text.strip() and not stat.S_ISCHR(os.fstat(0).st_mode):
        warn("the piped input is empty, so only the prompt is sent (--no-stdin ignores stdin)")
    return text
