"""Sorts a repository's GGUF files into models, projectors and draft heads, and picks among them."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

from msgspec import Struct

from fireside.runtime.store import quants
from fireside.runtime.store.header import SHARD, shard_names

# An "imatrix" file is calibration data, unless its name has a quant: then it is a model.
_NO_WEIGHTS = re.compile(r"mmproj|^(?!.*Q\d).*imatrix", re.IGNORECASE)
# A path that only a draft head has. Of DFlash and DSpark the engine runs neither.
_HEAD = re.compile(
    r"(^|/)(mtp|dspark)(/|-[^/]*$)|(?<![a-z])(dflash(?![a-z])|eagle-?3(?![a-z\d]))", re.IGNORECASE
)
# Words that both heads and whole models bear: m-Q8_0-MTP.gguf may be either.
_DOUBTFUL = re.compile(r"(?<![a-z])(mtp|nextn|dspark|assistant|draft(er)?)(?![a-z])", re.IGNORECASE)
# The heads that the engine may be able to run, best first.
_USABLE = [re.compile(words, re.IGNORECASE) for words in ("mtp|nextn|assistant", "eagle-?3")]
# A head shares the embeddings of its model, which are over a third of the smallest ones.
_HEAD_SHARE = 0.6
# Best first. Q8_0 is as good as 16 bits to the eye, but not every projector has a sound one.
_PROJECTOR_QUANTS = ["F16", "BF16", "Q8_0", "F32"]


class Variant(Struct, frozen=True):
    """One model in a repository."""

    quant: str
    paths: list[str]
    # Whether no other model in the repository has this quant, so that REPO:QUANT names it.
    unique: bool


class Contents:
    """What the files at `paths` are. `size_of` is asked only where names leave a doubt."""

    def __init__(self, paths: Iterable[str], size_of: Callable[[str], int]) -> None:
        self._paths = sorted(path for path in paths if path.lower().endswith(".gguf"))
        weights = [path for path in self._paths if not _NO_WEIGHTS.search(_name(path))]
        self.heads = _heads(weights, size_of)
        firsts = (shard_names(path)[0] for path in weights if path not in self.heads)
        labels = {first: quants.label(first) for first in firsts}
        taken = Counter(labels.values())
        self.variants = [
            Variant(quant, shard_names(first), unique=bool(quant) and taken[quant] == 1)
            for first, quant in labels.items()
        ]

    def projector(self, model: str) -> str | None:
        """The projector for the file `model`: the nearest to it, in the best quant."""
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
        """The draft head for the file `model`: named after it, near to it, and in a like quant."""
        folders, stem = list(PurePosixPath(model).parents), _stem(model)
        ranked = []
        for path in self.heads:
            folder = PurePosixPath(path).parent
            # A folder of heads, such as MTP/, serves the models beside it.
            home = folder.parent if _HEAD.search(f"{folder.name}/") else folder
            kinds = [rank for rank, kind in enumerate(_USABLE) if kind.search(path)]
            if kinds and home in folders and not re.search("dflash|dspark", path, re.IGNORECASE):
                unlike = abs(quants.bits(path) - quants.bits(model))
                ranked.append((_stem(path) != stem, kinds[0], folders.index(home), unlike, path))
        return min(ranked)[-1] if ranked else None


def may_be_head(path: str) -> bool:
    return bool(_DOUBTFUL.search(_name(path)))


def _heads(weights: list[str], size_of: Callable[[str], int]) -> set[str]:
    """The files named as heads, and those of a doubtful name that are too small for the model."""

    def parameters(path: str) -> float:
        return size_of(path) * 8 / quants.bits(path)

    heads = {path for path in weights if _HEAD.search(path)}
    rest = [path for path in weights if path not in heads]
    doubtful = [path for path in rest if may_be_head(path) and not SHARD.search(path)]
    plain = [path for path in rest if not may_be_head(path)]
    if doubtful and plain:
        totals: Counter[str] = Counter()
        for path in plain:
            totals[shard_names(path)[0]] += int(parameters(path))
        limit = _HEAD_SHARE * min(totals.values())
        heads.update(path for path in doubtful if parameters(path) < limit)
    return heads


def _stem(path: str) -> list[str]:
    """The words of a file's name that say which model it belongs to."""
    name = SHARD.sub("", _name(path)).upper().removesuffix(".GGUF").replace(quants.label(path), "")
    words = re.findall(r"[A-Z0-9]+", name)
    return [word for word in words if not any(kind.fullmatch(word) for kind in _USABLE)]


def _name(path: str) -> str:
    return PurePosixPath(path).name
