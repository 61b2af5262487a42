"""Sorts a repository's GGUF files into models, projectors and draft heads, and picks among them."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

from msgspec import Struct

from fireside.runtime.store import quants
from fireside.runtime.store.header import SHARD_SUFFIX, shard_names

# An "imatrix" file is calibration data, unless its name has a quant: then it is a model.
_AUXILIARY_FILE = re.compile(r"mmproj|^(?!.*Q\d).*imatrix", re.IGNORECASE)
# A path that only a draft head has. The engine runs neither DFlash nor DSpark heads.
_HEAD_PATH = re.compile(
    r"(^|/)(mtp|dspark)(/|-[^/]*$)|(?<![a-z])(dflash(?![a-z])|eagle-?3(?![a-z\d]))", re.IGNORECASE
)
# Words in the names of both heads and whole models: m-Q8_0-MTP.gguf may be either.
_AMBIGUOUS_HEAD_NAME = re.compile(
    r"(?<![a-z])(mtp|nextn|dspark|assistant|draft(er)?)(?![a-z])", re.IGNORECASE
)
# The heads that the engine may be able to run, best first.
_SUPPORTED_HEADS = [
    re.compile(words, re.IGNORECASE) for words in ("mtp|nextn|assistant", "eagle-?3")
]
# A head's largest size, as a share of its model's parameters. It is this high because a head holds
# a copy of the embeddings, which are over a third of the smallest models.
_MAX_HEAD_SHARE = 0.6
# Best first. Q8_0 is usually as good as 16 bits, but some published Q8_0 projectors are broken.
_PROJECTOR_QUANTS = ["F16", "BF16", "Q8_0", "F32"]


class Variant(Struct, frozen=True):
    """One model in a repository."""

    quant: str
    paths: list[str]
    # Whether no other model in the repository has this quant, so that REPO:QUANT names it.
    unique: bool


class RepoContents:
    """Classifies a repository's GGUF files. `size_of` is called only for ambiguous names."""

    def __init__(self, paths: Iterable[str], size_of: Callable[[str], int]) -> None:
        self._paths = sorted(path for path in paths if path.lower().endswith(".gguf"))
        weights = [path for path in self._paths if not _AUXILIARY_FILE.search(_name(path))]
        self.heads = _find_heads(weights, size_of)
        first_shards = (shard_names(path)[0] for path in weights if path not in self.heads)
        labels = {first: quants.label(first) for first in first_shards}
        counts = Counter(labels.values())
        self.variants = [
            Variant(quant, shard_names(first), unique=bool(quant) and counts[quant] == 1)
            for first, quant in labels.items()
        ]

    def projector(self, model: str) -> str | None:
        """Pick the projector for the file `model`: in the nearest folder, then the best quant."""
        folders = list(PurePosixPath(model).parents)

        def rank(path: str) -> tuple[int, int]:
            order = [*_PROJECTOR_QUANTS, quants.label(path)]
            return folders.index(PurePosixPath(path).parent), order.index(quants.label(path))

        found = [
            path
            for path in self._paths
            if "mmproj" in _name(path).lower() and PurePosixPath(path).parent in folders
        ]
        return min(found, key=rank, default=None)

    def head(self, model: str) -> str | None:
        """Pick the draft head for the file `model`: by name, kind, folder, then nearest quant."""
        folders, stem = list(PurePosixPath(model).parents), _stem(model)
        ranked = []
        for path in self.heads:
            folder = PurePosixPath(path).parent
            # A folder of heads, such as MTP/, serves the models beside it.
            served_folder = folder.parent if _HEAD_PATH.search(f"{folder.name}/") else folder
            kinds = [rank for rank, kind in enumerate(_SUPPORTED_HEADS) if kind.search(path)]
            is_unsupported = not kinds or re.search("dflash|dspark", path, re.IGNORECASE)
            if is_unsupported or served_folder not in folders:
                continue
            distance = folders.index(served_folder)
            bits_apart = abs(quants.bits(path) - quants.bits(model))
            ranked.append((_stem(path) != stem, kinds[0], distance, bits_apart, path))
        return min(ranked)[-1] if ranked else None


def may_be_head(path: str) -> bool:
    return bool(_AMBIGUOUS_HEAD_NAME.search(_name(path)))


def _find_heads(weights: list[str], size_of: Callable[[str], int]) -> set[str]:
    """Find the files named as heads, and those with ambiguous names too small to be the model."""

    def parameters(path: str) -> float:
        return size_of(path) * 8 / quants.bits(path)

    heads = {path for path in weights if _HEAD_PATH.search(path)}
    rest = [path for path in weights if path not in heads]
    ambiguous = [path for path in rest if may_be_head(path) and not SHARD_SUFFIX.search(path)]
    models = [path for path in rest if not may_be_head(path)]
    if ambiguous and models:
        totals: Counter[str] = Counter()
        for path in models:
            totals[shard_names(path)[0]] += int(parameters(path))
        limit = _MAX_HEAD_SHARE * min(totals.values())
        heads.update(path for path in ambiguous if parameters(path) < limit)
    return heads


def _stem(path: str) -> list[str]:
    """Return the words of a file's name that say which model it belongs to."""
    name = SHARD_SUFFIX.sub("", _name(path)).upper().removesuffix(".GGUF")
    words = re.findall(r"[A-Z0-9]+", name.replace(quants.label(path), ""))
    return [word for word in words if not any(kind.fullmatch(word) for kind in _SUPPORTED_HEADS)]


def _name(path: str) -> str:
    return PurePosixPath(path).name
