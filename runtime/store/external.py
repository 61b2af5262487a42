"""Finds the GGUF files that the Hugging Face cache, Ollama and LM Studio already hold."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgspec
from msgspec import structs

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.store import catalogue
from fireside.runtime.store.header import read_header
from fireside.runtime.store.modelfile import read_modelfile
from fireside.runtime.store.reference import Reference
from fireside.runtime.store.stored import StoredModel
from fireside.runtime.store.variants import RepoContents, may_be_head

# Where Ollama's Linux installer keeps the system service's models.
OLLAMA_SERVICE = Path("/usr/share/ollama/.ollama/models")
# These stores belong to other tools, so a model that cannot be read is skipped.
_READ_ERRORS = (OSError, ValueError, KeyError)
# Reading a header takes about 50 ms, so it is skipped for files larger than any draft head.
MAX_HEAD_BYTES = 7e9


def external_models() -> list[StoredModel]:
    found: list[StoredModel] = []
    for store in (_hugging_face, _ollama, _lm_studio):
        with suppress(*_READ_ERRORS):
            found.extend(store())
    return found


def _hugging_face() -> Iterator[StoredModel]:
    # huggingface_hub.constants has these rules too, but takes long to import.
    home = _env_path("HF_HOME", _env_path("XDG_CACHE_HOME", Path.home() / ".cache") / "huggingface")
    cache = _env_path("HF_HUB_CACHE", _env_path("HUGGINGFACE_HUB_CACHE", home / "hub"))
    for folder in sorted(cache.glob("models--*--*")):
        repo = folder.name.removeprefix("models--").replace("--", "/")
        # A snapshot holds only the files fetched at its commit, so older ones may have more.
        snapshots = sorted(folder.glob("snapshots/*"), key=os.path.getmtime)
        yield from _repository_models("huggingface", repo, snapshots)


class _LMStudioSettings(msgspec.Struct, rename="camel"):
    downloads_folder: str


def _lm_studio() -> Iterator[StoredModel]:
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"]
    with suppress(*_READ_ERRORS):
        pointer = (Path.home() / ".lmstudio-home-pointer").read_text("utf-8")
        homes.insert(0, Path(pointer.strip().strip('"')))
    stores = [home / "models" for home in homes]
    for home in homes:
        with suppress(*_READ_ERRORS):
            text = (home / "settings.json").read_bytes()
            stores.append(Path(msgspec.json.decode(text, type=_LMStudioSettings).downloads_folder))
    for store in dict.fromkeys(store.resolve() for store in stores):
        for folder in sorted(store.glob("*/*/")):
            repo = f"{folder.parent.name}/{folder.name}"
            yield from _repository_models("lmstudio", repo, [folder])


def _repository_models(source: str, repo: str, folders: list[Path]) -> Iterator[StoredModel]:
    """Yield the complete models among copies of a repository's files. Later folders win."""
    files = {
        path.relative_to(folder).as_posix(): path
        for folder in folders
        for path in folder.rglob("*.gguf")
        if os.path.exists(path)  # noqa: PTH110 (Path's raises where access is denied)
    }
    contents = RepoContents(files, lambda path: files[path].stat().st_size)
    for variant in contents.variants:
        with suppress(*_READ_ERRORS):
            first = variant.paths[0]
            # A head that is alone in its repository cannot be told by size, so read its header.
            stat = files[first].stat()
            is_ambiguous = may_be_head(first) and stat.st_size < MAX_HEAD_BYTES
            if is_ambiguous and _is_head(files[first], stat.st_mtime_ns):
                continue
            name = f"{repo}:{variant.quant}" if variant.unique else f"{repo}/{first}"
            shards = [files[path] for path in variant.paths]
            projector = files.get(contents.projector(first) or "")
            head = files.get(contents.head(first) or "")
            model = _stored_model(name, source, shards, projector, head)
            origin = Reference(repo, variant.quant, first)
            yield structs.replace(model, quant=variant.quant, origin=origin)


@lru_cache(256)
def _is_head(path: Path, _modified_ns: int) -> bool:
    """Cached until the file changes, since a server scans the stores for every request."""
    with suppress(FiresideError):
        return read_header(path).is_head
    return False


class _OllamaDescriptor(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str = ""
    runner: str = ""

    def blob(self, store: Path) -> Path:
        return store / "blobs" / self.digest.replace(":", "-")


class _OllamaManifest(msgspec.Struct):
    layers: list[_OllamaDescriptor] | None = None
    # Since Ollama 0.40 a name may stand for several manifests, one for each of its runners.
    manifests: list[_OllamaDescriptor] = []


def _ollama() -> Iterator[StoredModel]:
    stores = [Path.home() / ".ollama/models", OLLAMA_SERVICE]
    if override := os.environ.get("OLLAMA_MODELS"):
        stores = [Path(override).expanduser().absolute()]
    for store in stores:
        # Ollama 0.40 writes manifests-v2, and may leave the same name in manifests as well.
        paths = [*store.glob("manifests/*/*/*/*"), *store.glob("manifests-v2/*/*/*/*")]
        named = {_ollama_name(path): path for path in paths if path.exists()}
        for name, path in sorted(named.items()):
            with suppress(*_READ_ERRORS):
                yield _ollama_model(store, name, path)


def _ollama_name(path: Path) -> str:
    host, owner, model, tag = path.parts[-4:]
    name = f"{owner}/{model}:{tag}".removesuffix(":latest")
    if host not in ("registry.ollama.ai", "ollama.com"):
        return f"{host}/{name}"
    name = name.removeprefix("library/")
    return f"ollama:{name}" if catalogue.differs_in_ollama(name.lower()) else name


def _ollama_model(store: Path, name: str, path: Path) -> StoredModel:
    manifest = msgspec.json.decode(path.read_bytes(), type=_OllamaManifest)
    for child in sorted(manifest.manifests, key=lambda child: child.runner != "llamacpp"):
        # Only some of them were pulled, and not all are GGUF.
        with suppress(*_READ_ERRORS):
            return _ollama_model(store, name, child.blob(store))
    layers = manifest.layers or []
    kinds = [layer.media_type.rpartition(".")[2] for layer in layers]
    if "adapter" in kinds:
        raise ValueError("the weights alone would answer as the base model")
    if kinds.count("model") > 1:
        raise ValueError("llama.cpp finds a model's shards by their names, which blobs lack")
    blobs = {kind: layer.blob(store) for kind, layer in zip(kinds, layers, strict=True)}
    model = _stored_model(name, "ollama", [blobs["model"]], blobs.get("projector"))
    return structs.replace(model, modelfile=read_modelfile(blobs))


def _stored_model(
    name: str, source: str, shards: list[Path], projector: Path | None, head: Path | None = None
) -> StoredModel:
    # Raises for a name or path that is not UTF-8, which no list or request could spell.
    f"{name}{shards[0]}".encode()
    size = sum(path.stat().st_size for path in [*shards, projector, head] if path)
    modified = shards[0].stat().st_mtime
    return StoredModel(name, shards[0], size, source, projector, modified, head=head)


def _env_path(variable: str, default: Path) -> Path:
    return Path(os.path.expandvars(os.environ.get(variable) or default)).expanduser().absolute()
