"""Plans a pull: which files to download or convert, and where they go. It writes nothing."""

import hashlib
from collections.abc import Callable, Collection
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from fireside.runtime.core.errors import EngineError, NotFound
from fireside.runtime.core.units import size
from fireside.runtime.store import catalogue, library, manifest, quants
from fireside.runtime.store.header import Header
from fireside.runtime.store.hub.repository import Repository
from fireside.runtime.store.hub.selection import GpuMemory, exact_reference, select_variant
from fireside.runtime.store.manifest import File, Manifest
from fireside.runtime.store.reference import Reference
from fireside.runtime.store.stored import StoredModel
from fireside.runtime.store.variants import RepoContents, Variant

if TYPE_CHECKING:
    from fireside.runtime.store.convert.writer import FileConversion

# llama.cpp cannot quantize a projector, which is small anyway.
PROJECTOR_QUANT = "Q8_0"


class PullPlan(Struct):
    folder: Path
    manifest: Manifest
    # Reads the model's header, with the metadata arrays named, without fetching any weights.
    header: Callable[[Collection[str]], Header]
    # What was decided and why, for the user.
    notes: list[str]
    # The rest is only for a conversion: the safetensors files to download, the job for each
    # output path, and the model's bytes in every quant.
    weights: list[File] = []
    conversions: "dict[str, FileConversion]" = {}
    quant_sizes: dict[str, int] = {}


def plan_pull(repository: Repository, ref: Reference, gpu_memory: GpuMemory) -> PullPlan:
    contents = repository.contents
    # Take the hub's letter case. If the repository is the safetensors fallback, the names differ,
    # and the model keeps the requested one.
    if repository.name.lower() == ref.repo.lower():
        ref = structs.replace(ref, repo=repository.name)
    has_model = contents.variants or any(p.endswith(".safetensors") for p in repository.paths)
    if ref.file in contents.heads or (contents.heads and not has_model):
        raise NotFound(
            f"{ref.file or min(contents.heads)} in {ref.repo} is a draft head, not a model",
            "pull the model that it was made for, which brings a head that is published beside it",
        )
    if not contents.variants or repository.name != ref.repo:
        return _plan_from_safetensors(repository, ref, gpu_memory)
    plan = _plan_from_gguf(repository, ref, gpu_memory)
    if (name := catalogue.short_name(ref.repo)) and (caveat := catalogue.entries()[name].caveat):
        plan.notes.append(caveat)
    return plan


def _plan_from_gguf(repository: Repository, ref: Reference, gpu_memory: GpuMemory) -> PullPlan:
    contents = repository.contents
    current = _stored_copy(ref.repo, ref)
    stored = _stored_variant(current, contents)
    if stored and _is_loadable(repository, stored):
        variant, reason = stored, ""
    else:
        variant, reason = _select_loadable(repository, ref, gpu_memory)
    amount = size(repository.variant_bytes(variant))
    notes = [f"chose {variant.quant or variant.paths[0]} ({amount}): {reason}"] if reason else []

    exact = exact_reference(ref, variant)
    name = str(exact if ref.quant or ref.file else ref)
    folder = manifest.folder_for(ref.repo, exact.quant or exact.file, ref.revision)
    old = manifest.read(folder)
    if current and current.origin and current.path.parent != folder:
        problem = "the engine cannot load" if stored else f"{ref.repo} no longer has"
        notes.append(
            f"{problem} {current.path.name}; your copy stays until `fireside rm {current.origin}`"
        )
    projector = contents.projector(variant.paths[0])
    new = Manifest(
        name=old.name if old else name,
        repo=ref.repo,
        quant=variant.quant,
        files=[repository.file(path) for path in variant.paths],
        projector=repository.file(projector) if projector else None,
        revision=ref.revision,
        commit=repository.commit,
    )
    new = structs.replace(new, head=_select_head(repository, new, old, notes))
    header = partial(repository.header, variant.paths)
    return PullPlan(folder, new, header, notes)


def _select_loadable(
    repository: Repository, ref: Reference, gpu_memory: GpuMemory
) -> tuple[Variant, str]:
    """Like `select_variant`, but pass over those that the engine cannot load."""
    variants, gpu_memory = list(repository.contents.variants), cache(gpu_memory)
    while variants:
        variant, reason = select_variant(variants, ref, repository.variant_bytes, gpu_memory)
        if _is_loadable(repository, variant):
            return variant, reason
        variants.remove(variant)
        if variants and (ref.quant or ref.file):
            raise EngineError(
                f"{ref} is in a quant that llama.cpp has removed, or that only a fork of it has",
                f"name another quant, or pull {ref.repo} alone for one that loads",
            )
    raise EngineError(
        f"{ref.repo} has only quants that llama.cpp has removed, or that only a fork of it has",
        "find another repository of the model with `fireside search`",
    )


def _is_loadable(repository: Repository, variant: Variant) -> bool:
    """Whether ggml has the types of all its tensors. Only an unusual name costs a request."""
    if variant.quant in quants.REMOVED:
        return False
    if quants.has_standard_label(variant.paths[0]):
        return True
    try:
        types = repository.header(variant.paths).tensor_types.values()
    except EngineError:
        # A damaged file is reported by the download's checksum, or else by the load.
        return True
    return all(each in quants.BLOCK_SIZES for each in types)


def _stored_copy(repo: str, ref: Reference) -> StoredModel | None:
    """Find the model that an earlier pull of `ref` took from `repo`."""
    from_repo = [model for model in library.pulled_models() if model.is_from(repo)]
    return library.find_among(from_repo, str(ref))


def _stored_variant(model: StoredModel | None, contents: RepoContents) -> Variant | None:
    """Find the variant of a stored model, so that an update keeps its quant."""
    if not model or not model.origin:
        return None
    same = [each for each in contents.variants if each.paths[0] == model.origin.file]
    same += [each for each in contents.variants if each.unique and each.quant == model.quant]
    return same[0] if same else None


def _select_head(
    repository: Repository, new: Manifest, old: Manifest | None, notes: list[str]
) -> File | None:
    """Return the model's draft head if the engine can use it, and else add a note on why not."""
    shards = [file.path for file in new.files]
    if not (path := repository.contents.head(shards[0])):
        return None
    file = repository.file(path)
    if file.name.lower() in (each.name.lower() for each in new.all_files):
        file = structs.replace(file, renamed=f"head-{file.name}")
    if old and (old.head, old.files) == (file, new.files):
        return file
    try:
        model = repository.header(shards)
        if model.head_kind:
            reason = "the model's file holds one"
        elif (head := repository.header([path])).is_head and head.drafts_for(model):
            return file
        else:
            reason = "the engine cannot use it"
    except EngineError as error:
        reason = error.message
    notes.append(f"the draft head {path} is left out: {reason}")
    return None


def _plan_from_safetensors(
    repository: Repository, ref: Reference, gpu_memory: GpuMemory
) -> PullPlan:
    from fireside.runtime.store.convert import writer
    from fireside.runtime.store.convert.plan import plan_conversion

    repo = repository.name
    if ref.file:
        raise NotFound(
            f"{repo} has no GGUF files, so no {ref.file}", f"pull {repo} alone, to convert it"
        )
    checkpoint, (model, *projectors) = plan_conversion(repo, repository.paths, repository.read)
    sizes = writer.file_sizes(model)
    quant, notes = _conversion_quant(repo, ref, sizes, gpu_memory)
    weights = [repository.file(path) for path in checkpoint.weight_files]
    source_digest = "".join([checkpoint.digest.hexdigest(), *(file.checksum for file in weights)])

    def output_file(name: str, num_bytes: int) -> File:
        return File(name, num_bytes, hashlib.sha256((source_digest + name).encode()).hexdigest())

    conversions, projector = {model.name: writer.FileConversion(model, quant)}, None
    for output in projectors:
        conversions[output.name] = writer.FileConversion(output, PROJECTOR_QUANT)
        projector = output_file(output.name, writer.file_sizes(output)[PROJECTOR_QUANT])
    folder = manifest.folder_for(repo, quant, ref.revision)
    old = manifest.read(folder)
    new = Manifest(
        name=old.name if old else str(ref),
        repo=repo,
        quant=quant,
        files=[output_file(model.name, sizes[quant])],
        projector=projector,
        revision=ref.revision,
        commit=repository.commit,
    )

    def header(_arrays: Collection[str]) -> Header:
        return writer.planned_header(model, quant)

    return PullPlan(folder, new, header, notes, weights, conversions, sizes)


def _conversion_quant(
    repo: str, ref: Reference, sizes: dict[str, int], gpu_memory: GpuMemory
) -> tuple[str, list[str]]:
    """Choose the requested quant, else the stored one, else the one that a download would get."""
    if ref.quant and ref.quant not in sizes:
        raise NotFound(
            f"{repo} has no GGUF files, and cannot be converted to {ref.quant}",
            f"name one of: {', '.join(sizes)}",
        )
    if ref.quant:
        return ref.quant, []
    stored = _stored_copy(repo, ref)
    if stored and stored.quant in sizes:
        return stored.quant, []
    variants = [Variant(quant, [quant], unique=True) for quant in sizes]
    chosen, reason = select_variant(variants, ref, lambda each: sizes[each.quant], gpu_memory)
    return chosen.quant, [f"chose {chosen.quant} ({size(sizes[chosen.quant])}): {reason}"]
