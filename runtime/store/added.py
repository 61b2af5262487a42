"""The names that `fireside add` gave to the user's own files: one small JSON file for each."""

import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import msgspec

from fireside.runtime.core.errors import FiresideError, InvalidRequest
from fireside.runtime.core.paths import data_dir
from fireside.runtime.store import manifest

# The format's version. `manifest.VERSION` says which changes need a new one.
VERSION = 1
# No slash, plus or .gguf suffix: those mark a repository, an adapter and a path.
_NAME = re.compile(r"(?!.*\.gguf$)\w[\w.:-]{0,63}", re.ASCII | re.IGNORECASE)


class AddedName(msgspec.Struct, frozen=True):
    name: str
    # Absolute. The first shard, if the model has several.
    path: str
    version: int = VERSION


def validate_name(name: str) -> str:
    """Return `name` as it is stored, or raise if it cannot be a model's name."""
    name = name.removesuffix(":latest")
    if not _NAME.fullmatch(name):
        raise InvalidRequest(
            f"{name[:100]!r} cannot be a model's name",
            "use up to 64 letters, digits and . _ - :, and give the name before the file",
        )
    return name


def read_all() -> list[AddedName]:
    found = []
    for file in sorted(_root().glob("*.json")):
        # A file in a newer format must not hide the rest.
        with suppress(FiresideError):
            found.append(manifest.read_versioned(file, AddedName, VERSION))
    return [each for each in found if each]


def read(name: str) -> AddedName | None:
    return manifest.read_versioned(_file(name), AddedName, VERSION)


def write(name: str, path: Path) -> None:
    _root().mkdir(parents=True, exist_ok=True)
    manifest.write_json(_file(validate_name(name)), AddedName(name, str(path)))


def remove(name: str) -> bool:
    """Delete the name, and return whether it existed."""
    if not os.path.lexists(file := _file(name)):
        return False
    file.unlink()
    return True


def _root() -> Path:
    return data_dir() / "names"


def _file(name: str) -> Path:
    return _root() / f"{quote(name.lower().removesuffix(':latest'), safe='')}.json"
