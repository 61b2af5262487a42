"""Reads a safetensors repository's settings and tensor shapes, without its weights."""

import hashlib
import math
from collections.abc import Callable
from typing import Any

import msgspec
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

MAX_JSON_BYTES = 100_000_000
DTYPE_BYTES = {"BF16": 2, "F16": 2, "F32": 4}


class Unsupported(Exception):
    """Why a repository cannot be converted faithfully."""


class Tensor(msgspec.Struct, frozen=True):
    """Where a tensor lies in a safetensors file, and how to write it."""

    shape: tuple[int, ...]
    dtype: str = "F32"
    file: str = ""
    start: int = 0
    # The values of a tensor that is in no file, but is computed from the model's settings.
    values: list[float] = []
    # For Q and K projections: the head dimension. ggml's RoPE needs each head's rows interleaved.
    rope_head_dim: int = 0
    # llama.cpp needs float32 for a table that it adds to activations, such as the positions.
    keep_f32: bool = False
    # For fused gate and up projections: which half of each expert's rows this is, 0 or 1.
    half: int | None = None

    @property
    def is_quantizable(self) -> bool:
        return len(self.shape) in (2, 3) and self.shape[-1] % 32 == 0 and not self.keep_f32

    def num_bytes(self, ggml_type: GGMLQuantizationType) -> int:
        block, block_bytes = GGML_QUANT_SIZES[ggml_type]
        return math.prod(self.shape) // block * block_bytes


class Checkpoint:
    """A repository as a converter sees it. `read(path, n)` fetches a file's first n bytes."""

    def __init__(self, paths: list[str], read: Callable[[str, int], bytes]) -> None:
        self._paths, self._read = paths, read
        # A hash of every text read, so that a changed template makes a stored model out of date.
        self.digest = hashlib.sha256()
        self.weight_files = self._find_weight_files()
        self.config: dict[str, Any] = self.json("config.json")
        # The tensors that the converter has neither taken nor dropped yet.
        self.unused: dict[str, Tensor] = {}

    def text(self, path: str) -> str:
        """Fetch a small file's text, or return "" if the repository has none."""
        if path not in self._paths:
            return ""
        data = self._read(path, MAX_JSON_BYTES + 1)
        require(len(data) <= MAX_JSON_BYTES, f"its {path} is too large")
        self.digest.update(data)
        return data.decode("utf-8-sig")

    def json(self, path: str) -> Any:
        return msgspec.json.decode(self.text(path) or "{}")

    def read_tensor_tables(self) -> None:
        for file in self.weight_files:
            header_bytes = int.from_bytes(self._read(file, 8), "little")
            require(header_bytes <= MAX_JSON_BYTES, f"its {file} is damaged")
            header = msgspec.json.decode(self._read(file, 8 + header_bytes)[8:])
            header.pop("__metadata__", None)
            for name, entry in header.items():
                start = 8 + header_bytes + entry["data_offsets"][0]
                self.unused[name] = Tensor(tuple(entry["shape"]), entry["dtype"], file, start)

    def take(self, name: str, rope_head_dim: int = 0, keep_f32: bool = False) -> Tensor:
        require(name in self.unused, f"it lacks the tensor {name}")
        tensor = self.unused.pop(name)
        require(tensor.dtype in DTYPE_BYTES, f"its weights are stored as {tensor.dtype}")
        require(tensor.shape and min(tensor.shape) > 0, f"its tensor {name} is empty")
        return msgspec.structs.replace(tensor, rope_head_dim=rope_head_dim, keep_f32=keep_f32)

    def take_with_bias(self, gguf_name: str, hf_name: str) -> dict[str, Tensor]:
        return {
            f"{gguf_name}.{kind}": self.take(f"{hf_name}.{kind}") for kind in ("weight", "bias")
        }

    def drop(self, *parts: str) -> None:
        """Discard the tensors whose names contain any of `parts`."""
        self.unused = {n: t for n, t in self.unused.items() if not any(part in n for part in parts)}

    def _find_weight_files(self) -> list[str]:
        if "model.safetensors" in self._paths:
            return ["model.safetensors"]
        files = set(self.json("model.safetensors.index.json").get("weight_map", {}).values())
        require(files, "it has neither GGUF nor safetensors weights")
        require(files <= set(self._paths), "some of its weights are missing")
        return sorted(files)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def expect(settings: dict[str, Any], **values: object) -> None:
    """Refuse a setting unless it has the one value that we convert, or is left at that default."""
    for key, value in values.items():
        require(settings.get(key, value) == value, f"it sets {key} to {settings.get(key)!r}")
