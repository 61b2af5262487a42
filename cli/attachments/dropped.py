"""Paths as a terminal writes them when files are dropped on it, and the pictures among them."""

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from fireside.cli.inputs.compose import is_picture, read_image
from fireside.cli.terminal.output import note, warn
from fireside.templates.conversation import Image

START = r"(?:file://|~|\.{1,2})?/"
# In quotes, or bare with a backslash before each space.
PATH = re.compile(
    rf"""(?<!\S)(?:'{START}(?:[^'\n]|'\\''){{1,1000}}'|"{START}[^"\n]{{1,1000}}"|"""
    rf"""{START}(?:\\.|[^ \t\n\\]){{1,1000}})"""
)


def typed_paths(typed: str) -> list[Path]:
    """One path that exists as it stands, or else the words that a shell would make of it."""
    words = [typed]
    if not os.path.exists(_path(typed)):  # noqa: PTH110 (Path's raises for a long name)
        with suppress(ValueError):
            words = shlex.split(typed)
    return [_path(word) for word in words]


def image_paths_in(text: str) -> list[Path]:
    """The pictures on this machine whose paths stand in a message. A bare file name is not one."""
    paths = [path for found in PATH.findall(text) for path in typed_paths(found.rstrip(".,;:?!)"))]
    return [p for p in dict.fromkeys(paths) if is_picture(p) and os.path.isfile(p)]  # noqa: PTH113


def attach_images(pictures: list[Path], model: str, sees: bool) -> list[Image]:
    """Read the pictures that a message names, and tell the user what became of each."""
    for path in pictures:
        if sees:
            note(f"attached the picture {path.name}")
        else:
            warn(f"{model} cannot see images, so it gets only the path of {path.name}")
    return [read_image(path) for path in pictures] if sees else []


def _path(word: str) -> Path:
    if word.startswith("file://"):
        word = unquote(word.removeprefix("file://"))
    return Path(os.path.expanduser(word))  # noqa: PTH111 (Path's own raises for ~nobody)
