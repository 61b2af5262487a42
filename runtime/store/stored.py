"""A model on this machine, whichever tool put it there."""

from pathlib import Path

from msgspec import Struct

from fireside.runtime.store.modelfile import Modelfile
from fireside.runtime.store.reference import Reference

PULLED, ADDED = "fireside", "added"


class FileStamp(Struct, frozen=True):
    """A file's size and modification time, which show whether it was replaced."""

    size: int
    modified_ns: int


class StoredModel(Struct, frozen=True):
    name: str
    # The first shard, if the model has several.
    path: Path
    # Bytes in all its files.
    size: int
    # "fireside", "added", "huggingface", "ollama", "lmstudio", or "file" for one given by its path.
    source: str
    projector: Path | None
    # Seconds since the epoch.
    modified: float
    quant: str = ""
    # The repository, quant and file that it came from, where those are known.
    origin: Reference | None = None
    # A draft head in a file of its own.
    head: Path | None = None
    modelfile: Modelfile = Modelfile()

    def stamp(self) -> FileStamp | None:
        """Stat the model's first file now. None means that the file is gone."""
        try:
            stat = self.path.stat()
        except OSError:
            return None
        return FileStamp(stat.st_size, stat.st_mtime_ns)

    def is_from(self, repo: str) -> bool:
        return self.origin is not None and self.origin.repo.lower() == repo.lower()
