"""A model on this machine, whichever tool put it there."""

from pathlib import Path

from msgspec import Struct

from fireside.runtime.store.reference import Reference

OURS = "fireside"


class StoredModel(Struct, frozen=True):
    name: str
    # The first part, if the model has several.
    path: Path
    # Bytes in all its files.
    size: int
    # "fireside", "huggingface", "ollama", "lmstudio", or "file" for one given by its path.
    source: str
    projector: Path | None
    # Seconds since the epoch.
    modified: float
    quant: str = ""
    # The repository, quant and file that it came from, where those are known.
    origin: Reference | None = None

    def matches(self, wanted: Reference) -> bool:
        origin = self.origin
        return (
            origin is not None
            and origin.repo.lower() == wanted.repo.lower()
            and origin.revision == wanted.revision
            and wanted.quant in ("", origin.quant)
            and wanted.file.lower() in ("", origin.file.lower())
        )
