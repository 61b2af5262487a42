"""The store's layout: a folder for each model, which is listed once its manifest is written."""

from pathlib import Path, PurePosixPath
from typing import TypeVar
from urllib.parse import quote

import msgspec

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.paths import data_dir

# A new field with a default keeps the version, if a release that ignores the field still runs the
# model correctly, as it does without a draft head. Any other change needs a new version.
VERSION = 1
MANIFEST = "manifest.json"
# The subfolder that holds a pull's files until all of them are complete.
PARTIAL = "partial"

Record = TypeVar("Record")


class File(msgspec.Struct, frozen=True, omit_defaults=True):
    # The path in the repository.
    path: str
    size: int
    # The hub's checksum; for a converted file, a digest of its sources' checksums.
    checksum: str
    # The stored file's name, if another of the model's files has the last segment of `path`.
    renamed: str = ""

    @property
    def name(self) -> str:
        return self.renamed or PurePosixPath(self.path).name


class Manifest(msgspec.Struct, frozen=True):
    name: str
    repo: str
    quant: str
    files: list[File]
    projector: File | None = None
    revision: str = "main"
    commit: str = ""
    head: File | None = None
    version: int = VERSION

    @property
    def all_files(self) -> list[File]:
        return [file for file in (*self.files, self.projector, self.head) if file]


class _Versioned(msgspec.Struct):
    version: int


def root() -> Path:
    return data_dir() / "models"


def folder_for(repo: str, variant: str, revision: str = "main") -> Path:
    """Return a model's folder. Hub names ignore case and never hold `--`, so none collide."""
    words = [*repo.split("/"), variant, *([revision] if revision != "main" else [])]
    return root() / "--".join(quote(word, safe="") for word in words).lower()


def lock_file(folder: Path) -> Path:
    """Return the lock for writing or removing `folder`. It lies outside, to outlive a removal."""
    return root() / ".locks" / folder.name


def read(folder: Path) -> Manifest | None:
    """Read the folder's manifest. None means missing or damaged, which the next pull repairs."""
    manifest = read_versioned(folder / MANIFEST, Manifest, VERSION)
    return manifest if manifest and manifest.files else None


def write(folder: Path, manifest: Manifest) -> None:
    write_json(folder / MANIFEST, manifest)


def read_versioned(path: Path, record_type: type[Record], version: int) -> Record | None:
    """Read a JSON file, or return None if it is missing or damaged. A newer format raises."""
    try:
        text = path.read_bytes()
        if msgspec.json.decode(text, type=_Versioned).version > version:
            raise FiresideError(
                "a newer fireside wrote this file", "upgrade, or delete it", private=str(path)
            )
        return msgspec.json.decode(text, type=record_type)
    except (OSError, ValueError):
        return None


def write_json(path: Path, record: msgspec.Struct) -> None:
    """Replace a JSON file atomically. Like the model files, it is readable by other users."""
    # Imported here because every command reads the store, and few write to it.
    from fireside.runtime.core.files import atomic_write

    with atomic_write(path, mode=0o644) as file:
        file.write(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
