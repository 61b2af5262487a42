"""Reads a safetensors repository's settings and tensor shapes, without its weights."""

import hashlib
import math
from typing import Any, Protocol

import msgspec

MAX_JSON_BYTES = 100_000_000
DTYPE_BYTES = {"BF16": 2, "F16": 2, "F32": 4}


class RepoFiles(Protocol):
    """What a conversion needs of a repository."""

    name: str
    paths: list[str]

    def read(self, path: str, max_bytes: int) -> bytes:
        """Fetch the start of a file."""


class Unsupported(Exception):
    """Why a repository cannot be converted faithfully."""


class SourceTensor(msgspec.Struct, frozen=True):
    """Where a tensor lies in a safetensors file."""

    file: str
    dtype: str
    shape: tuple[int, ...]
    start: int

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BYTES[self.dtype]


class Checkpoint:
    def __init__(self, repository: RepoFiles) -> None:
        self.repository = repository
        # A hash of every text read, so that a changed template makes a stored model out of date.
        self.digest = hashlib.sha256()

    def text(self, path: str) -> str:
        """Fetch a small file's text, or return "" if the repository has none."""
        if path not in self.repository.paths:
            return ""
        data = self.repository.read(path, MAX_JSON_BYTES + 1)
        require(len(data) <= MAX_JSON_BYTES, f"its {path} is too large")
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

    def tensors(self, file: str) -> dict[str, SourceTensor]:
        header_bytes = int.from_bytes(self.repository.read(file, 8), "little")
        require(header_bytes <= MAX_JSON_BYTES, f"its {file} is damaged")
        header = msgspec.json.decode(self.repository.read(file, 8 + header_bytes)[8:])
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            start = 8 + header_bytes + entry["data_offsets"][0]
            tensors[name] = SourceTensor(file, entry["dtype"], tuple(entry["shape"]), start)
        return tensors


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def expect(settings: dict[str, Any], **values: object) -> None:
    """Refuse a setting unless it has the one value that we convert, or is left at that default."""
    for key, value in values.items():
        require(settings.get(key, value) == value, f"it sets {key} to {settings.get(key)!r}")
