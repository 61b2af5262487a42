"""Finds the models on this machine by name, with no network."""

from contextlib import suppress
from pathlib import Path

from msgspec import structs

from fireside.runtime.errors import FiresideError, InvalidRequest, NotFound
from fireside.runtime.store import catalogue, manifest
from fireside.runtime.store.header import shard_names
from fireside.runtime.store.reference import MAX_LENGTH, Reference, parse
from fireside.runtime.store.stored import OURS, StoredModel

MAX_LISTED = 30


def find(name: str) -> StoredModel:
    """The model with any spelling of `name`, or the file at that absolute path."""
    if name.startswith("/"):
        return _file(Path(name))
    # Other tools' stores take longer to walk, so they come only when ours has no match.
    if found := pick(own_models(), name):
        return found
    everything = models()
    if found := pick(everything, name):
        return found
    raise not_found(name, [model.name for model in everything])


def models() -> list[StoredModel]:
    """Our models and then other tools', each with a name of its own."""
    from fireside.runtime.store.others import other_models

    named: dict[str, StoredModel] = {}
    for model in [*own_models(), *other_models()]:
        spellings = [model.name, f"{model.source}:{model.name}", str(model.path)]
        if name := next((name for name in spellings if name.lower() not in named), None):
            named[name.lower()] = structs.replace(model, name=name)
    return list(named.values())


def own_models() -> list[StoredModel]:
    """The models that fireside pulled, the newest first."""
    found = []
    for folder in manifest.root().glob("*"):
        # A folder that is being removed, or is in a newer format, must not hide the rest.
        with suppress(OSError, FiresideError):
            if stored := manifest.read(folder):
                found.append(_own(folder, stored))
    return sorted(found, key=lambda model: (-model.modified, model.name))


def pick(among: list[StoredModel], name: str) -> StoredModel | None:
    plain = name.lower().removesuffix(":latest")
    if found := next((model for model in among if model.name.lower() == plain), None):
        return found
    try:
        wanted = parse(name)
    except InvalidRequest:
        return None
    return next((model for model in among if wanted and model.matches(wanted)), None)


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
    return NotFound(f"there is no stored model named {name!r}", hint)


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
    )


def _file(path: Path) -> StoredModel:
    try:
        found = path.is_file()
    except OSError as error:
        raise NotFound(f"cannot read {path}: {error.strerror}", "check the path") from None
    if not found:
        raise NotFound(f"there is no model file at {path}", "give the path of a .gguf file")
    # A missing part is left for the header reader to name.
    parts = [part for name in shard_names(path.name) if (part := path.with_name(name)).exists()]
    size = sum(part.stat().st_size for part in parts)
    first = parts[0] if parts else path
    return StoredModel(str(first), first, size, "file", None, first.stat().st_mtime)
