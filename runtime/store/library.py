"""Finds the models on this machine by name, with no network."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from msgspec import structs

from fireside.runtime.core.errors import FiresideError, InvalidRequest, NotFound
from fireside.runtime.core.model_name import ModelName
from fireside.runtime.store import added, catalogue, manifest
from fireside.runtime.store.header import shard_names
from fireside.runtime.store.reference import MAX_NAME_LENGTH, Reference, ollama_name, parse
from fireside.runtime.store.stored import ADDED, PULLED, StoredModel

MAX_NAMES_IN_HINT = 30
MAX_PATH_LENGTH = 4096


class Library:
    """The stored models at one moment. Each store is scanned at most once, when first needed."""

    def find(self, name: str) -> StoredModel:
        """Find the model with any spelling of `name`, or the file at that absolute path."""
        if ModelName(name).is_path:
            return _from_path(Path(name))
        # Other tools' stores take longer to scan, so they are read only if ours has no match.
        if found := self._own.find(name) or self._all.find(name):
            if found.source == ADDED and not found.stamp():
                raise NotFound(
                    f"the file that {found.name} names is not there",
                    f"run `fireside add {found.name} FILE` with its new place, or `fireside rm`",
                    private=str(found.path),
                )
            return found
        names = [model.name for model in self.models]
        raise _not_found(name, [each for each in names if not ModelName(each).is_path])

    @cached_property
    def models(self) -> list[StoredModel]:
        """Our models and then other tools'. A name that is taken gets its source as a prefix."""
        from fireside.runtime.store.external import external_models

        named: dict[str, StoredModel] = {}
        for model in [*self._own.models, *external_models()]:
            spellings = [model.name, f"{model.source}:{model.name}", str(model.path)]
            if name := next((name for name in spellings if name.lower() not in named), None):
                named[name.lower()] = structs.replace(model, name=name)
        return list(named.values())

    @cached_property
    def _own(self) -> "_Index":
        return _Index([*map(_from_added_name, added.read_all()), *pulled_models()])

    @cached_property
    def _all(self) -> "_Index":
        return _Index(self.models)


class _Index:
    """Models by name and by repository, so that looking all of them up takes linear time."""

    def __init__(self, models: list[StoredModel]) -> None:
        self.models = models
        self._by_name = {model.name.lower(): model for model in reversed(models)}
        self._by_repo: dict[str, list[StoredModel]] = {}
        self._by_short_name: dict[str, list[StoredModel]] = {}
        for model in models:
            if model.origin:
                self._by_repo.setdefault(model.origin.repo.lower(), []).append(model)
                stem = model.name.removesuffix(f":{model.quant}")
                self._by_short_name.setdefault(stem, []).append(model)

    def find(self, name: str) -> StoredModel | None:
        if found := self._by_name.get((ollama_name(name) or name).lower().removesuffix(":latest")):
            return found
        try:
            ref = parse(name)
        except InvalidRequest:
            return None
        if not ref:
            return None
        candidates = list(self._by_repo.get(ref.repo.lower(), []))
        if "/" not in name:
            # A model keeps its short name even if the catalogue later points that name elsewhere.
            candidates += self._by_short_name.get(catalogue.short_name(ref.repo) or "", [])
        candidates += self._by_repo.get(catalogue.original_repo(ref.repo).lower(), [])
        for model in candidates:
            origin = model.origin
            if (
                origin
                and origin.revision == ref.revision
                and ref.accepts(origin.quant, origin.file)
            ):
                return model
        return None


def find(name: str) -> StoredModel:
    return Library().find(name)


def models() -> list[StoredModel]:
    return Library().models


def pulled_models() -> list[StoredModel]:
    """List the models that fireside pulled, the newest first."""
    found = []
    for folder in manifest.root().glob("*"):
        # A folder that is being removed, or is in a newer format, must not hide the rest.
        with suppress(OSError, FiresideError):
            if stored := manifest.read(folder):
                found.append(_from_manifest(folder, stored))
    return sorted(found, key=lambda model: (-model.modified, model.name))


def update_references() -> dict[str, Reference]:
    """Map the name of each pulled model to the reference that updates it."""
    pulled = pulled_models()
    index, references = _Index(pulled), {}
    for model in reversed(pulled):
        assert model.origin
        ref = model.origin
        with suppress(InvalidRequest):
            ref = structs.replace(parse(model.name) or ref, repo=ref.repo)
        # With several quants of one repository stored, the bare name finds only one of them.
        if not ref.file and index.find(str(ref)) is not model:
            ref = structs.replace(ref, quant=model.quant)
        references[model.name] = ref
    return dict(sorted(references.items()))


def pull_reference(name: str) -> Reference | None:
    """Return what `fireside pull NAME` fetches. A stored model is updated from its own origin."""
    ref = parse(name)
    stored = find_among(pulled_models(), name)
    if ref and stored and stored.origin:
        return structs.replace(ref, repo=stored.origin.repo)
    return ref


def find_among(candidates: list[StoredModel], name: str) -> StoredModel | None:
    return _Index(candidates).find(name)


def _not_found(name: str, known: list[str]) -> NotFound:
    name = name[:MAX_NAME_LENGTH]
    listed = ", ".join(known[:MAX_NAMES_IN_HINT])
    if len(known) > MAX_NAMES_IN_HINT:
        listed += ", …"
    hint = f"stored models: {listed}" if known else "no model is stored yet"
    with suppress(InvalidRequest):
        if parse(name):
            hint = f"get it with `fireside pull {name}`; {hint}"
    closest = closest_name(name, [*catalogue.repos(), *known])
    if closest and closest.lower() != name.lower():
        hint = f"did you mean {closest}? {hint}"
    # The name is a client's own text, which must stay out of the log, so only the hint repeats it.
    return NotFound("there is no stored model of that name", hint)


def closest_name(name: str, names: list[str]) -> str | None:
    from difflib import get_close_matches

    # People often leave out a model's owner and quant.
    spellings = {each.lower().rpartition("/")[2].partition(":")[0]: each for each in names}
    spellings |= {each.lower(): each for each in names}
    close = get_close_matches(name.lower(), spellings, n=1, cutoff=0.7)
    return spellings[close[0]] if close else None


def _from_manifest(folder: Path, stored: manifest.Manifest) -> StoredModel:
    first = stored.files[0]
    return StoredModel(
        name=stored.name,
        path=folder / first.name,
        size=sum(file.size for file in stored.all_files),
        source=PULLED,
        projector=folder / stored.projector.name if stored.projector else None,
        modified=(folder / manifest.MANIFEST).stat().st_mtime,
        quant=stored.quant,
        origin=Reference(stored.repo, stored.quant, first.path, stored.revision),
        head=folder / stored.head.name if stored.head else None,
    )


def _from_added_name(entry: added.AddedName) -> StoredModel:
    try:
        return structs.replace(_from_path(Path(entry.path)), name=entry.name, source=ADDED)
    except (NotFound, OSError):
        # A name whose file is gone stays listed, so that the user can remove it.
        return StoredModel(entry.name, Path(entry.path), 0, ADDED, None, 0)


def _from_path(path: Path) -> StoredModel:
    if len(str(path)) > MAX_PATH_LENGTH:
        raise NotFound(f"a path has at most {MAX_PATH_LENGTH:,} characters", "check the path")
    try:
        found = path.is_file()
    except OSError as error:
        raise NotFound(
            f"this path cannot be read ({error.strerror})", "check it", private=str(path)
        ) from None
    if not found:
        raise NotFound(
            "there is no model file at this path",
            "give the path of a .gguf file",
            private=str(path),
        )
    # A missing shard is left for `read_header` to report.
    shards = [shard for name in shard_names(path.name) if (shard := path.with_name(name)).exists()]
    size = sum(shard.stat().st_size for shard in shards)
    first = shards[0] if shards else path
    return StoredModel(str(first), first, size, "file", None, first.stat().st_mtime)
