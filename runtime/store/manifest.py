"""The store's layout: a folder for each model, which counts once its manifest is written."""

import os
from pathlib import Path, PurePosixPath
from urllib.parse import quote

import msgspec

from fireside.runtime.errors import FiresideError
from fireside.runtime.paths import data_dir

VERSION = 1
MANIFEST = "manifest.json"
# The subfolder that holds a pull's files until all of them are whole.
PARTIAL = "partial"


class File(msgspec.Struct, frozen=True):
    # As the repository has it. The stored file has the last segment as its name.
    path: str
    size: int
    # The hub's checksum; for a converted file, a digest of its sources' checksums.
    checksum: str

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name


class Manifest(msgspec.Struct, frozen=True):
    name: str
    repo: str
    quant: str
    files: list[File]
    projector: File | None = None
    revision: str = "main"
    commit: str = ""
    version: int = VERSION

    @property
    def all_files(self) -> list[File]:
        return [*self.files, self.projector] if self.projector else self.files


class _Versioned(msgspec.Struct):
    version: int


def root() -> Path:
    return data_dir() / "models"


def folder_for(repo: str, variant: str, revision: str = "main") -> Path:
    """Hub names never hold `--` and ignore letter case, so no two models share a folder."""
    words = [*repo.split("/"), variant, *([revision] if revision != "main" else [])]
    return root() / "--".join(quote(word, safe="") for word in words).lower()


def lock_file(folder: Path) -> Path:
    """Held while `folder` is written or removed, so it lies outside."""
    return root() / ".locks" / folder.name


def read(folder: Path) -> Manifest | None:
    """The folder's manifest, or None if it has no whole one, which the next pull mends."""
    try:
        text = (folder / MANIFEST).read_bytes()
        if msgspec.json.decode(text, type=_Versioned).version > VERSION:
            raise FiresideError(
                f"{folder} was written by a newer fireside", "upgrade, or delete that folder"
            )
        manifest = msgspec.json.decode(text, type=Manifest)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    return manifest if manifest.files else None


def write(folder: Path, manifest: Manifest) -> None:
    draft = folder / f"{MANIFEST}.new"
    with draft.open("wb") as file:
        file.write(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(folder / MANIFEST)
