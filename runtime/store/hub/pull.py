"""Pulls a model into the store. It is listed only once all of its files are whole."""

import errno
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from msgspec import Struct, structs

from fireside.runtime.errors import FiresideError, NotFound
from fireside.runtime.store import library, manifest
from fireside.runtime.store.choice import choose, name_of
from fireside.runtime.store.download import download, fetched
from fireside.runtime.store.hub import Repository
from fireside.runtime.store.manifest import File, Manifest
from fireside.runtime.store.reference import Reference
from fireside.runtime.store.reporter import Reporter
from fireside.runtime.store.stored import StoredModel
from fireside.runtime.store.variants import Variant, projector, variants
from fireside.runtime.units import size


class Order(Struct):
    """What a pull has to do."""

    folder: Path
    manifest: Manifest
    # What to download, and what makes the model's files of it if it is not those files itself.
    sources: list[File]
    convert: Callable[[File, dict[str, Path], Path, Reporter], None] | None = None


def pull(wanted: Reference, reporter: Reporter) -> StoredModel:
    repository = Repository(wanted.repo, wanted.revision)
    wanted = structs.replace(wanted, repo=repository.name)
    if found := variants(repository.paths):
        order = _gguf_order(repository, found, wanted, reporter)
    else:
        order = _conversion_order(repository, wanted)
    with _writing(wanted), _locked(order.folder, reporter):
        _carry_out(order, repository, reporter)
    return next(model for model in library.own_models() if model.path.parent == order.folder)


def _gguf_order(
    repository: Repository, found: list[Variant], wanted: Reference, reporter: Reporter
) -> Order:
    def size_of(variant: Variant) -> int:
        if missing := [path for path in variant.paths if path not in repository.paths]:
            raise NotFound(f"{wanted.repo} lacks the part {missing[0]}", "pull another quant")
        return sum(map(repository.size, variant.paths))

    # Pulling a stored model again updates it, whatever would be chosen now.
    origins = [model.origin for model in library.own_models() if model.matches(wanted)]
    stored = [each for each in found if any(o and o.file == each.paths[0] for o in origins)]
    variant, reason = (stored[0], "") if stored else choose(found, wanted, size_of)
    length, exact = size_of(variant), name_of(wanted, variant)
    if reason:
        reporter.say(f"chose {variant.quant or variant.paths[0]} ({size(length)}): {reason}")
    vision = projector(repository.paths, variant.paths[0])
    listed = Manifest(
        name=str(exact if wanted.quant or wanted.file else wanted),
        repo=wanted.repo,
        quant=variant.quant,
        files=[repository.file(path) for path in variant.paths],
        projector=repository.file(vision) if vision else None,
        revision=wanted.revision,
        commit=repository.commit,
    )
    folder = manifest.folder_for(wanted.repo, exact.quant or exact.file, wanted.revision)
    return Order(folder, listed, listed.all_files)


def _conversion_order(repository: Repository, wanted: Reference) -> Order:
    from fireside.runtime.store.convert import plan, writer

    if repository.unsafe:
        raise FiresideError(
            f"{wanted.repo} lists {repository.unsafe[0]!r}, which is not a safe file name",
            "pull another repository",
        )
    if wanted.file or wanted.quant not in ("", writer.QUANT):
        raise NotFound(
            f"{wanted.repo} has no GGUF files, so no {wanted.file or wanted.quant}",
            f"pull {wanted.repo} alone, to convert it to {writer.QUANT}",
        )
    conversion = plan.plan(repository)
    sources = [repository.file(path) for path in conversion.weights]
    stamp = "".join([conversion.digest, *(file.checksum for file in sources)])
    outputs = {output.name: output for output in conversion.outputs}
    model, *rest = [
        File(name, writer.size(output), hashlib.sha256((stamp + name).encode()).hexdigest())
        for name, output in outputs.items()
    ]
    listed = Manifest(
        name=str(structs.replace(wanted, quant="")),
        repo=wanted.repo,
        quant=writer.QUANT,
        files=[model],
        projector=rest[0] if rest else None,
        revision=wanted.revision,
        commit=repository.commit,
    )

    def convert(file: File, weights: dict[str, Path], target: Path, reporter: Reporter) -> None:
        writer.write(outputs[file.path], weights, target, reporter)

    folder = manifest.folder_for(wanted.repo, writer.QUANT, wanted.revision)
    return Order(folder, listed, sources, convert)


def _carry_out(order: Order, repository: Repository, reporter: Reporter) -> None:
    folder, partial = order.folder, order.folder / manifest.PARTIAL
    old = manifest.read(folder)
    new = structs.replace(order.manifest, name=old.name) if old else order.manifest
    needed = [file for file in new.all_files if not _is_stored(file, old, folder)]
    if not needed:
        reporter.say(f"{new.name} is up to date")
        return

    sources = order.sources if order.convert else needed
    converted = sum(file.size for file in needed) if order.convert else 0
    _check_space(new.name, converted + sum(file.size - fetched(file, partial) for file in sources))
    partial.mkdir(parents=True, exist_ok=True)
    made = {file.path: download(repository, file, partial, reporter) for file in sources}
    if order.convert:
        weights, made = made, {file.path: partial / file.name for file in needed}
        for file in needed:
            order.convert(file, weights, made[file.path], reporter)

    # An update that is cut short here must not leave a listed mix of old and new parts.
    (folder / manifest.MANIFEST).unlink(missing_ok=True)
    # Old files go first: on a Mac, a name that changed only in letter case is the new file's too.
    names = {file.name for file in new.all_files}
    for stale in [file.name for file in (old.all_files if old else []) if file.name not in names]:
        (folder / stale).unlink(missing_ok=True)
    for file in needed:
        _keep(made[file.path], folder / file.name)
    manifest.write(folder, new)
    shutil.rmtree(partial)
    reporter.say(f"pulled {new.name} ({size(sum(file.size for file in new.all_files))})")


def _is_stored(file: File, old: Manifest | None, folder: Path) -> bool:
    path = folder / file.name
    return bool(
        old and file in old.all_files and path.exists() and path.stat().st_size == file.size
    )


def _keep(made: Path, target: Path) -> None:
    with made.open("rb") as file:
        os.fsync(file.fileno())
    made.replace(target)


def _check_space(name: str, needed: int) -> None:
    free = shutil.disk_usage(manifest.root()).free
    if needed > free:
        raise FiresideError(
            f"{name} needs {size(needed)} of disk space, and {manifest.root()} has {size(free)}",
            "free some (see `fireside list`), or set FIRESIDE_HOME to a folder on a larger disk",
        )


@contextmanager
def _locked(folder: Path, reporter: Reporter) -> Iterator[None]:
    lock = FileLock(manifest.lock_file(folder))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        reporter.say("waiting for another pull of the same model")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _writing(wanted: Reference) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = "make it writable, or set FIRESIDE_HOME to a folder that is"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            hint = f"free some space and pull again to go on, or run `fireside rm {wanted}`"
        raise FiresideError(f"cannot write to {manifest.root()}: {error.strerror}", hint) from None
