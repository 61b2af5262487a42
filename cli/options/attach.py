"""What `-f`, `-i` and `/file` put in a message, with a word on what a folder or a glob held."""

import os
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct, structs

from fireside.cli import client
from fireside.cli.inputs import compose, folders
from fireside.cli.inputs.files import MAX_CHARACTERS, read_bytes
from fireside.cli.terminal import answer
from fireside.cli.terminal.output import note, warn
from fireside.runtime.core.encoding import encoding_of
from fireside.runtime.core.errors import ContextOverflow, InvalidRequest
from fireside.runtime.core.pdf import is_pdf
from fireside.runtime.core.requests import ChatRequest
from fireside.templates.conversation import Image

NAMES_SHOWN = 6
# Git too calls a file binary by its first bytes.
HEAD_BYTES = 8000


class Haul(Struct):
    """What one folder or glob gave."""

    given: Path
    parts: dict[Path, str | Image] = {}
    binary: list[Path] = []

    def summary(self, settings: ChatRequest) -> str:
        count = f"{len(self.parts):,} file{'s' * (len(self.parts) != 1)}"
        texts = [part for part in self.parts.values() if isinstance(part, str)]
        tokens = f", {_tokens(texts, settings)}" if texts else ""
        left_out = f"; left out as binary: {self._names(self.binary)}" if self.binary else ""
        return f"{self.given}: took {count}{tokens} ({self._names(self.parts)}){left_out}"

    def _names(self, files: Iterable[Path]) -> str:
        names = [str(file).removeprefix(f"{self.given}/") for file in files]
        more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
        return ", ".join(names[:NAMES_SHOWN]) + more


def attach(
    files: Iterable[Path | str] | None, images: Iterable[Path | str] | None, settings: ChatRequest
) -> list[str | Image]:
    """Each file once, as quoted text or a picture. The model of `settings` counts the tokens."""
    parts: dict[Path, str | Image] = {}
    hauls = []
    for paths, as_pictures in (images, True), (files, False):
        for given in (Path(os.path.expanduser(path)) for path in paths or []):  # noqa: PTH111
            if folders.is_glob(given) or os.path.isdir(given):  # noqa: PTH112 (Path's may raise)
                hauls.append(_gather(given, as_pictures))
                parts |= hauls[-1].parts
            elif as_pictures or compose.is_picture(given):
                parts[given] = compose.read_image(given)
            else:
                parts[given] = compose.quote_file(given)
    for haul in hauls:
        note(haul.summary(settings))
    return list(parts.values())


def _gather(given: Path, as_pictures: bool) -> Haul:
    haul, characters = Haul(given), 0
    files = folders.files_of(given)
    # The icons in a folder of code are not meant for the model, but `-f '*.png'` is.
    if as_pictures or (folders.is_glob(given) and compose.is_picture(given)):
        haul.parts = {file: compose.read_image(file) for file in filter(compose.is_picture, files)}
        files = []
    for file in files:
        try:
            head = read_bytes(file, HEAD_BYTES)
            if not is_pdf(head) and (compose.is_picture(file) or not encoding_of(head)):
                haul.binary.append(file)
                continue
            haul.parts[file] = text = compose.quoted(file, compose.read_document(file))
        except InvalidRequest as error:
            warn(f"{error.message}; it is left out")
            continue
        if (characters := characters + len(text)) > MAX_CHARACTERS:
            raise InvalidRequest(
                f"{given} holds more than {MAX_CHARACTERS:,} characters, which no context does",
                "name the folders or files that matter",
            )
    if not haul.parts:
        raise _nothing_in(given, as_pictures)
    return haul


def _nothing_in(given: Path, as_pictures: bool) -> InvalidRequest:
    kind = "picture" if as_pictures or compose.is_picture(given) else "text file"
    if folders.is_glob(given):
        return InvalidRequest(f"no {kind} matches {given}", "check the path")
    return InvalidRequest(
        f"{given} holds no {kind}",
        "hidden files, links and what .gitignore lists are left out; name such a file itself",
    )


def _tokens(texts: list[str], settings: ChatRequest) -> str:
    # Counting would load the model too, but would show no progress or notices.
    answer.whole(answer.narrated(client.load(settings.target)))
    try:
        count = client.count(structs.replace(settings, input="\n\n".join(texts)))
    except (ContextOverflow, InvalidRequest):
        return f"{sum(map(len, texts)):,} characters"
    return f"{count.tokens:,} tokens"
