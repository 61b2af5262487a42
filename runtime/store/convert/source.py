"""A safetensors repository's settings and tensor shapes, read without its weights."""

import hashlib
import math
from typing import Any, Protocol

import msgspec

MAX_JSON = 100_000_000
WIDTHS = {"BF16": 2, "F16": 2, "F32": 4}


class Files(Protocol):
    """What a conversion needs of a repository."""

    name: str
    paths: list[str]

    def read(self, path: str, limit: int) -> bytes:
        """The first `limit` bytes of a file."""


class Unsupported(Exception):
    """Why a repository cannot be converted faithfully."""


class Stored(msgspec.Struct, frozen=True):
    """Where a tensor lies in a safetensors file."""

    file: str
    dtype: str
    shape: tuple[int, ...]
    start: int

    @property
    def length(self) -> int:
        return math.prod(self.shape) * WIDTHS[self.dtype]


class Original:
    def __init__(self, repository: Files) -> None:
        self.repository = repository
        # A hash of every text read, so that a changed template makes a stored model out of date.
        self.digest = hashlib.sha256()

    def text(self, path: str) -> str:
        """A small file's text, or "" if the repository has none."""
        if path not in self.repository.paths:
            return ""
        data = self.repository.read(path, MAX_JSON + 1)
        require(len(data) <= MAX_JSON, f"its {path} is too large")
        self.digest.update(data)
        return data.decode("utf-8-sig")

    def json(self, path: str) -> Any:
        return msgspec.json.decode(self.text(path) or "{}")

    def weights(self) -> list[str]:
        if "model.safetensors" in self.repository.paths:
            return ["model.safetensors"]
        files = set(self.json("model.safetensors.index.json").get("weight_map", {}).values())
        require(bool(files), "it has neither GGUF nor safetensors weights")
        require(files <= set(self.repository.paths), "some of its weights are missing")
        return sorted(files)

    def tensors(self, file: str) -> dict[str, Stored]:
        length = int.from_bytes(self.repository.read(file, 8), "little")
        require(length <= MAX_JSON, f"its {file} is damaged")
        header = msgspec.json.decode(self.repository.read(file, 8 + length)[8:])
        header.pop("__metadata__", None)
        return {
            name: Stored(file, at["dtype"], tuple(at["shape"]), 8 + length + at["data_offsets"][0])
            for name, at in header.items()
        }


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def expect(settings: dict[str, Any], **values: object) -> None:
    """Refuse a setting unless it has the one value that we convert, or is left at that default."""
    for key, value in values.items():
        require(settings.get(key, value) == value, f"it sets {key} to {settings.get(key)!r}")
