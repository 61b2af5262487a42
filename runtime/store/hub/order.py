"""Decides what a pull has to do, and writes nothing."""

import hashlib
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from fireside.runtime.core.errors import EngineError, FiresideError, NotFound
from fireside.runtime.core.units import size
from fireside.runtime.store import catalogue, library, manifest
from fireside.runtime.store.header import Header
from fireside.runtime.store.hub.choice import GpuMemory, choose, name_of
from fireside.runtime.store.hub.repository import Repository
from fireside.runtime.store.manifest import File, Manifest
from fireside.runtime.store.reference import Reference
from fireside.runtime.store.stored import StoredModel
from fireside.runtime.store.variants import Contents, Variant

if TYPE_CHECKING:
    from fireside.runtime.store.convert.job import FileConversion

# The engine cannot quantize a projector, which is small anyway.
PROJECTOR_QUANT = "Q8_0"


class Order(Struct):
    folder: Path
    manifest: Manifest
    # Gives the model's header, with the arrays named, before any weight is fetched.
    header: Callable[[Collection[str]], Header]
    # What to download: the model's files themselves, or the weights that they are converted from.
    sources: list[File]
    # For a conversion: what makes each file, by its path, and the model's size in every quant.
    jobs: "dict[str, FileConversion]" = {}
    quant_sizes: dict[str, int] = {}
    # What was decided and why, for the user.
    notes: list[str] = []


def order_for(repository: Repository, wanted: Reference, gpu_memory: GpuMemory) -> Order:
    contents = repository.contents
    # The makers' repository may stand in for the one that is wanted, whose name the model keeps.
    if repository.name.lower() == wanted.repo.lower():
        wanted = structs.replace(wanted, repo=repository.name)
    has_model = contents.variants or any(p.endswith(".safetensors") for p in repository.paths)
    if wanted.file in contents.heads or (contents.heads and not has_model):
        raise NotFound(
            f"{wanted.file or min(contents.heads)} in {wanted.repo} is a draft head, not a model",
            "pull the model that it was made for, which brings a head that is published beside it",
        )
    if not contents.variants or repository.name != wanted.repo:
        return _conversion_order(repository, wanted, gpu_memory)
    order = _gguf_order(repository, wanted, gpu_memory)
    if (name := catalogue.short_name(wanted.repo)) and (caveat := catalogue.entries()[name].caveat):
        order.notes.append(caveat)
    return order


def _gguf_order(repository: Repository, wanted: Reference, gpu_memory: GpuMemory) -> Order:
    contents = repository.contents
    current = _stored_copy(wanted.repo, wanted)
    variant, reason = _same_variant(current, contents), ""
    if not variant:
        variant, reason = choose(contents.variants, wanted, repository.length, gpu_memory)
    length = size(repository.length(variant))
    notes = [f"chose {variant.quant or variant.paths[0]} ({length}): {reason}"] if reason else []

    exact = name_of(wanted, variant)
    name = str(exact if wanted.quant or wanted.file else wanted)
    folder = manifest.folder_for(wanted.repo, exact.quant or exact.file, wanted.revision)
    old = manifest.read(folder)
    if current and current.origin and current.path.parent != folder:
        notes.append(
            f"{wanted.repo} no longer has {current.path.name}; your copy stays until "
            f"`fireside rm {current.origin}`"
        )
    vision = contents.projector(variant.paths[0])
    listed = Manifest(
        name=old.name if old else name,
        repo=wanted.repo,
        quant=variant.quant,
        files=[repository.file(path) for path in variant.paths],
        projector=repository.file(vision) if vision else None,
        revision=wanted.revision,
        commit=repository.commit,
    )
    listed = structs.replace(listed, head=_head(repository, listed, old, notes))
    header = partial(repository.header, variant.paths)
    return Order(folder, listed, header, listed.all_files, notes=notes)


def _stored_copy(repo: str, wanted: Reference) -> StoredModel | None:
    """Find the model that an earlier pull of `wanted` took from `repo`."""
    from_repo = [model for model in library.own_models() if model.is_from(repo)]
    return library.pick(from_repo, str(wanted))


def _same_variant(model: StoredModel | None, contents: Contents) -> Variant | None:
    """Pulling a stored model again keeps its quant, whatever would be chosen now."""
    if not model or not model.origin:
        return None
    same = [each for each in contents.variants if each.paths[0] == model.origin.file]
    same += [each for each in contents.variants if each.unique and each.quant == model.quant]
    return same[0] if same else None


def _head(
    repository: Repository, new: Manifest, old: Manifest | None, notes: list[str]
) -> File | None:
    """The draft head that is worth its download. A note says why one is not."""
    parts = [file.path for file in new.files]
    if not (path := repository.contents.head(parts[0])):
        return None
    file = repository.file(path)
    if file.name.lower() in (each.name.lower() for each in new.all_files):
        file = structs.replace(file, renamed=f"head-{file.name}")
    if old and (old.head, old.files) == (file, new.files):
        return file
    try:
        model = repository.header(parts)
        if (
            not model.head
            and (head := repository.header([path])).is_head
            and head.drafts_for(model)
        ):
            return file
        why = "the model's file holds one" if model.head else "the engine cannot use it"
    except EngineError as error:
        why = error.message
    notes.append(f"the draft head {path} is left out: {why}")
    return None


def _conversion_order(repository: Repository, wanted: Reference, gpu_memory: GpuMemory) -> Order:
    from fireside.runtime.store.convert import plan, writer
    from fireside.runtime.store.convert.job import FileConversion

    repo = repository.name
    if repository.unsafe:
        raise FiresideError(
            f"{repo} lists {repository.unsafe[0]!r}, which is not a safe file name",
            "pull another repository",
        )
    if wanted.file:
        raise NotFound(
            f"{repo} has no GGUF files, so no {wanted.file}", f"pull {repo} alone, to convert it"
        )
    conversion = plan.plan(repository)
    model, *projectors = conversion.outputs
    sizes = writer.sizes(model)
    quant, notes = _conversion_quant(repo, wanted, sizes, gpu_memory)
    sources = [repository.file(path) for path in conversion.weights]
    stamp = "".join([conversion.digest, *(file.checksum for file in sources)])

    def converted(name: str, length: int) -> File:
        return File(name, length, hashlib.sha256((stamp + name).encode()).hexdigest())

    jobs, projector = {model.name: FileConversion(model, quant)}, None
    for output in projectors:
        jobs[output.name] = FileConversion(output, PROJECTOR_QUANT)
        projector = converted(output.name, writer.sizes(output)[PROJECTOR_QUANT])
    folder = manifest.folder_for(repo, quant, wanted.revision)
    old = manifest.read(folder)
    listed = Manifest(
        name=old.name if old else str(wanted),
        repo=repo,
        quant=quant,
        files=[converted(model.name, sizes[quant])],
        projector=projector,
        revision=wanted.revision,
        commit=repository.commit,
    )
    return Order(
        folder, listed, lambda _: writer.header(model, quant), sources, jobs, sizes, notes=notes
    )


def _conversion_quant(
    repo: str, wanted: Reference, sizes: dict[str, int], gpu_memory: GpuMemory
) -> tuple[str, list[str]]:
    """The quant that is named, else the stored one, else the one that a download would get."""
    if wanted.quant and wanted.quant not in sizes:
        raise NotFound(
            f"{repo} has no GGUF files, and cannot be converted to {wanted.quant}",
            f"name one of: {', '.join(sizes)}",
        )
    if wanted.quant:
        return wanted.quant, []
    stored = _stored_copy(repo, wanted)
    if stored and stored.quant in sizes:
        return stored.quant, []
    variants = [Variant(quant, [quant], unique=True) for quant in sizes]
    chosen, reason = choose(variants, wanted, lambda each: sizes[each.quant], gpu_memory)
    return chosen.quant, [f"chose {chosen.quant} ({size(sizes[chosen.quant])}): {reason}"]
