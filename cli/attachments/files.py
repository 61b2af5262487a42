"""What `-f`, `-i` and `/file` put in a message, with a word on what a folder or a glob held."""

import os
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from fireside.cli import client
from fireside.cli.inputs import compose, folders
from fireside.cli.inputs.files import MAX_CHARACTERS
from fireside.cli.inputs.overlap import STDOUT, is_same_file
from fireside.cli.terminal.answer import wait_for_model
from fireside.cli.terminal.output import note, warn
from fireside.cli.turn import loading
from fireside.cli.turn.settings import ChatSettings
from fireside.runtime.core.config import CommandOptions
from fireside.runtime.core.errors import ContextOverflow, InvalidRequest
from fireside.runtime.core.requests import ChatRequest
from fireside.templates.conversation import Image

NAMES_SHOWN = 6


class FolderContents(Struct):
    """What one folder or glob gave."""

    given: Path
    parts: dict[Path, str | Image] = {}
    binary: list[Path] = []

    def summary(self, settings: ChatSettings) -> str:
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
    options: CommandOptions, settings: ChatSettings, leave_out: Path | None = None
) -> list[str | Image]:
    """Each of the options' files once, as quoted text or a picture.

    The model of `settings` counts the tokens. No folder or glob gives the file `leave_out`.
    """
    parts: dict[Path, str | Image] = {}
    gathered = []
    for paths, as_pictures in (options.image, True), (options.file, False):
        for given in (Path(os.path.expanduser(path)) for path in paths):  # noqa: PTH111
            if folders.is_glob(given) or os.path.isdir(given):  # noqa: PTH112 (Path's may raise)
                gathered.append(_gather(given, as_pictures, options, leave_out))
                parts |= gathered[-1].parts
            elif as_pictures or compose.is_picture(given):
                parts[given] = compose.read_image(given)
            else:
                parts[given] = compose.quote_file(given, options.encoding, partial=options.truncate)
    for contents in gathered:
        note(contents.summary(settings))
    return list({os.path.realpath(path): part for path, part in parts.items()}.values())


def _gather(
    given: Path, as_pictures: bool, options: CommandOptions, leave_out: Path | None
) -> FolderContents:
    contents, characters = FolderContents(given), 0
    files = [file for file in folders.files_of(given) if not _is_output(file, leave_out)]
    # The icons in a folder of code are not meant for the model, but `-f '*.png'` is.
    if as_pictures or (folders.is_glob(given) and compose.is_picture(given)):
        pictures = filter(compose.is_picture, files)
        contents.parts = {file: compose.read_image(file) for file in pictures}
        files = []
    for file in files:
        try:
            if not compose.is_readable(file):
                contents.binary.append(file)
                continue
            text = compose.read_document(file, options.encoding, partial=options.truncate)
        except InvalidRequest as error:
            if options.truncate:
                warn(f"{error.message}; it is left out")
                continue
            if "--truncate" not in error.hint:
                advice = "pass --truncate to go on without it"
                error.hint = "; or ".join(filter(None, [error.hint, advice]))
            raise
        contents.parts[file] = quoted = compose.quoted(file, text)
        if (characters := characters + len(quoted)) > MAX_CHARACTERS:
            raise InvalidRequest(
                f"{given} holds more than {MAX_CHARACTERS:,} characters, which no context does",
                "name the folders or files that matter",
            )
    if not contents.parts:
        raise _nothing_in(given, as_pictures)
    return contents


def _is_output(file: Path, leave_out: Path | None) -> bool:
    """In `-f . > answer.txt`, the shell has made an empty file in the folder before we read it."""
    if leave_out and is_same_file(file, leave_out):
        return True
    return is_same_file(file, STDOUT) and not file.stat().st_size


def _nothing_in(given: Path, as_pictures: bool) -> InvalidRequest:
    kind = "picture" if as_pictures or compose.is_picture(given) else "text file"
    return InvalidRequest(
        f"no {kind} matches {given}" if folders.is_glob(given) else f"{given} holds no {kind}",
        "check the path; hidden files, links and what git ignores are taken only by their own name",
    )


def _tokens(texts: list[str], settings: ChatSettings) -> str:
    # Counting would load the model too, but would show no progress or notices.
    wait_for_model(loading.load(settings.model, settings.flags.load))
    target = loading.target(settings.model, settings.flags.load)
    try:
        count = client.count(ChatRequest(target, "\n\n".join(texts)))
    except (ContextOverflow, InvalidRequest):
        return f"{sum(map(len, texts)):,} characters"
    return f"{count.tokens:,} tokens"
