"""Paths as a terminal writes them when files are dropped on it, and the images among them."""

import os
import re
from contextlib import suppress
from pathlib import Path

from fireside.cli.inputs.compose import is_image, read_image
from fireside.cli.terminal.output import note, warn
from fireside.runtime.core import system
from fireside.templates.conversation import Image

if system.IS_WINDOWS:
    # Not \\host\share: merely looking for such a file would log in to that host.
    PATH_START, BARE_CHARACTER = r"(?:(?:file:///)?[A-Za-z]:|~|\.{1,2})[/\\]", r"\S"
else:
    # A backslash goes before each space.
    PATH_START, BARE_CHARACTER = r"(?:file://|~|\.{1,2})?/", r"(?:\\.|[^ \t\n\\])"
# A path in quotes, or bare.
PATH = re.compile(
    rf"""(?<!\S)(?:'{PATH_START}(?:[^'\n]|'\\''){{1,1000}}'|"{PATH_START}[^"\n]{{1,1000}}"|"""
    rf"""{PATH_START}{BARE_CHARACTER}{{1,1000}})"""
)


def split_paths(typed: str) -> list[Path]:
    """Take the text as one path if that exists, and otherwise split it as a shell would."""
    words = [typed]
    if not os.path.exists(_parse_path(typed)):  # noqa: PTH110 (Path's raises for long names)
        with suppress(ValueError):
            words = system.split_command(typed)
    return [_parse_path(word) for word in words]


def image_paths_in(text: str) -> list[Path]:
    """Find the paths of existing images in a message. A bare file name does not count."""
    paths = [path for found in PATH.findall(text) for path in split_paths(found.rstrip(".,;:?!)"))]
    return [p for p in dict.fromkeys(paths) if is_image(p) and os.path.isfile(p)]  # noqa: PTH113


def attach_images(paths: list[Path], model: str, has_vision: bool) -> list[Image]:
    """Read the images that a message names, and tell the user what became of each."""
    for path in paths:
        if has_vision:
            note(f"attached the picture {path.name}")
        else:
            warn(f"{model} cannot see images, so it gets only the path of {path.name}")
    return [read_image(path) for path in paths] if has_vision else []


def _parse_path(word: str) -> Path:
    if word.startswith("file://"):
        from urllib.request import url2pathname

        # Windows' version refuses a second colon, as in a stack trace's file:///C:/a.js:10.
        with suppress(OSError, ValueError):
            word = url2pathname(word.removeprefix("file://"))
    return Path(os.path.expanduser(word))  # noqa: PTH111 (Path's own raises for ~nobody)
