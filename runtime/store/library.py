"""Finds the models on this machine by name, with no network."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from msgspec import structs

from fireside.runtime.core.errors import FiresideError, InvalidRequest, NotFound
from fireside.runtime.core.model_name import ModelName
from fireside.runtime.store import added, catalogue, manifest
from fireside.runtime.store.header import shard_names
from fireside.runtime.store.reference import MAX_LENGTH, Reference, ollama_name, parse
from fireside.runtime.store.stored import ADDED, OURS, StoredModel

MAX_LISTED = 30
MAX_PATH = 4096


class Library:
    """The stored models at one moment. Each store is scanned at most once, when first needed."""

    def find(self, name: str) -> StoredModel:
        """The model with any spelling of `name`, or the file at that absolute path."""
        if ModelName(name).is_path:
            return _file(Path(name))
        # Other tools' stores take longer to scan, so they come only when ours has no match.
        if found := self._own.pick(name) or self._all.pick(name):
            if found.source == ADDED and not found.stamp():
                raise NotFound(
                    f"the file that {found.name} names is not there",
                    f"run `fireside add {found.name} FILE` with its new place, or `fireside rm`",
                    private=str(found.path),
                )
            return found
        raise not_found(
            name, [model.name for model in self.models if not ModelName(model.name).is_path]
        )

    @cached_property
    def models(self) -> list[StoredModel]:
        """Our models and then other tools', each with a name of its own."""
        from fireside.runtime.store.others import other_models

        named: dict[str, StoredModel] = {}
        for model in [*self._own.models, *other_models()]:
            spellings = [model.name, f"{model.source}:{model.name}", str(model.path)]
            if name := next((name for name in spellings if name.lower() not in named), None):
                named[name.lower()] = structs.replace(model, name=name)
        return list(named.values())

    @cached_property
    def _own(self) -> "_Index":
        return _Index([*map(_added, added.names()), *own_models()])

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

    def pick(self, name: str) -> StoredModel | None:
        if found := self._by_name.get((ollama_name(name) or name).lower().removesuffix(":latest")):
            return found
        try:
            wanted = parse(name)
        except InvalidRequest:
            return None
        if not wanted:
            return None
        candidates = list(self._by_repo.get(wanted.repo.lower(), []))
        if "/" not in name:
            # A model keeps its short name even if the catalogue later points that name elsewhere.
            candidates += self._by_short_name.get(catalogue.short_name(wanted.repo) or "", [])
        candidates += self._by_repo.get(catalogue.original_repo(wanted.repo).lower(), [])
        return next((model for model in candidates if model.is_variant(wanted)), None)


def find(name: str) -> StoredModel:
    return Library().find(name)


def models() -> list[StoredModel]:
    return Library().models


def own_models() -> list[StoredModel]:
    """The models that fireside pulled, the newest first."""
    found = []
    for folder in manifest.root().glob("*"):
        # A folder that is being removed, or is in a newer format, must not hide the rest.
        with suppress(OSError, FiresideError):
            if stored := manifest.read(folder):
                found.append(_own(folder, stored))
    return sorted(found, key=lambda model: (-model.modified, model.name))


def updates() -> dict[str, Reference]:
    """What to pull to bring each of our models up to date, by its name."""
    own, wanted = own_models(), {}
    index = _Index(own)
    for model in reversed(own):
        assert model.origin
        named = model.origin
        with suppress(InvalidRequest):
            named = structs.replace(parse(model.name) or named, repo=model.origin.repo)
        # A repository that has since gained a short name is pulled by that, and the short name
        # may find another of its quants.
        if not named.file and index.pick(str(named)) is not model:
            named = structs.replace(named, quant=model.quant)
        wanted[model.name] = named
    return dict(sorted(wanted.items()))


def pull_reference(name: str) -> Reference | None:
    """Return what `fireside pull NAME` fetches. A stored model is updated from its own origin."""
    wanted = parse(name)
    stored = pick(own_models(), name)
    if wanted and stored and stored.origin:
        return structs.replace(wanted, repo=stored.origin.repo)
    return wanted


def pick(among: list[StoredModel], name: str) -> StoredModel | None:
    return _Index(among).pick(name)


def not_found(name: str, known: list[str]) -> NotFound:
    name = name[:MAX_LENGTH]
    listed = ", ".join(known[:MAX_LISTED]) + (", …" if len(known) > MAX_LISTED else "")
    hint = f"stored models: {listed}" if known else "no model is stored yet"
    with suppress(InvalidRequest):
        if parse(name):
            hint = f"get it with `fireside pull {name}`; {hint}"
    meant = nearest(name, [*catalogue.repos(), *known])
    if meant and meant.lower() != name.lower():
        hint = f"did you mean {meant}? {hint}"
    # The name is a client's own text, which must stay out of the log, so only the hint repeats it.
    return NotFound("there is no stored model of that name", hint)


def nearest(name: str, names: list[str]) -> str | None:
    from difflib import get_close_matches

    # People often leave out a model's owner and quant.
    spellings = {each.lower().rpartition("/")[2].partition(":")[0]: each for each in names}
    spellings |= {each.lower(): each for each in names}
    close = get_close_matches(name.lower(), spellings, n=1, cutoff=0.7)
    return spellings[close[0]] if close else None


def _own(folder: Path, stored: manifest.Manifest) -> StoredModel:
    first = stored.files[0]
    return StoredModel(
        name=stored.name,
        path=folder / first.name,
        size=sum(file.size for file in stored.all_files),
        source=OURS,
        projector=folder / stored.projector.name if stored.projector else None,
        modified=(folder / manifest.MANIFEST).stat().st_mtime,
        quant=stored.quant,
        origin=Reference(stored.repo, stored.quant, first.path, stored.revision),
        head=folder / stored.head.name if stored.head else None,
    )


def _added(entry: added.AddedName) -> StoredModel:
    try:
        return structs.replace(_file(Path(entry.path)), name=entry.name, source=ADDED)
    except (NotFound, OSError):
        # It stays in the list, from which the user can remove it.
        return StoredModel(entry.name, Path(entry.path), 0, ADDED, None, 0)


def _file(path: Path) -> StoredModel:
    if len(str(path)) > MAX_PATH:
        raise NotFound(f"a path has at most {MAX_PATH:,} characters", "check the path")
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
    # A missing part is left for the header reader to name.
    parts = [part for name in shard_names(path.name) if (part := path.with_name(name)).exists()]
    size = sum(part.stat().st_size for part in parts)
    first = parts[0] if parts else path
    return StoredModel(str(first), first, size, "file", None, first.stat().st_mtime)
