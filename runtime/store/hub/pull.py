"""Pulls a model into the store. It is listed only once all of its files are whole."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from msgspec import structs

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.units import size
from fireside.runtime.store import library, manifest
from fireside.runtime.store.hub.choice import GpuMemory
from fireside.runtime.store.hub.files import downloaded_bytes, fetch_file, matches_checksum
from fireside.runtime.store.hub.order import Order, order_for
from fireside.runtime.store.hub.origin import open_repository
from fireside.runtime.store.hub.repository import Repository
from fireside.runtime.store.manifest import File
from fireside.runtime.store.reference import Reference
from fireside.runtime.store.reporter import Quantize, Reporter
from fireside.runtime.store.stored import StoredModel


def pull(
    wanted: Reference, reporter: Reporter, gpu_memory: GpuMemory, quantize: Quantize
) -> StoredModel:
    repository = open_repository(wanted, reporter.notify)
    order = order_for(repository, wanted, gpu_memory)
    for note in order.notes:
        reporter.notify(note)
    with _writing(wanted), _locked(order.folder, reporter):
        _carry_out(order, repository, reporter, quantize)
    return next(model for model in library.own_models() if model.path.parent == order.folder)


def rehearse(order: Order, reporter: Reporter) -> Iterator[str]:
    """What a pull would do, as lines of text, or the error that it would end in."""
    yield from order.notes
    if not (needed := _needed(order, reporter)):
        yield f"{order.manifest.name} is up to date"
        return
    for file in order.sources if order.jobs else needed:
        yield f"would download {file.name} ({size(_left(order, file))})"
    for file in needed if order.jobs else []:
        yield f"would convert it to {file.name} ({size(file.size)})"
    yield f"{order.manifest.name} would need {size(_check_space(order, needed))} of disk space"


def _needed(order: Order, reporter: Reporter) -> list[File]:
    """The model's files that are not in its folder, or not as the hub has them."""
    old = manifest.read(order.folder)

    def is_stored(file: File) -> bool:
        path = order.folder / file.name
        if not (old and path.exists()):
            return False
        stat, listed = path.stat(), (order.folder / manifest.MANIFEST).stat()
        if order.jobs:
            # A converted file has no checksum of its own, and its planned size may be an estimate.
            return structs.replace(file, size=stat.st_size) in old.all_files
        if file not in old.all_files or stat.st_size != file.size:
            return False
        return stat.st_mtime_ns <= listed.st_mtime_ns or matches_checksum(path, file, reporter)

    return [file for file in order.manifest.all_files if not is_stored(file)]


def _carry_out(
    order: Order, repository: Repository, reporter: Reporter, quantize: Quantize
) -> None:
    folder, partial = order.folder, order.folder / manifest.PARTIAL
    old, new, needed = manifest.read(folder), order.manifest, _needed(order, reporter)
    if not needed:
        reporter.notify(f"{new.name} is up to date")
        return

    sources = order.sources if order.jobs else needed
    _check_space(order, needed)
    partial.mkdir(parents=True, exist_ok=True)
    made = {file.path: fetch_file(repository, file, partial, reporter) for file in sources}
    if order.jobs:
        weights, made = made, {file.path: partial / file.name for file in needed}
        for file in needed:
            order.jobs[file.path].run(weights, made[file.path], reporter, quantize)

    # An update that is cut short here must not leave a listed mix of old and new parts.
    (folder / manifest.MANIFEST).unlink(missing_ok=True)
    # Old files go first: on a Mac, a name that changed only in letter case is the new file's too.
    names = {file.name for file in new.all_files}
    for stale in [file.name for file in (old.all_files if old else []) if file.name not in names]:
        (folder / stale).unlink(missing_ok=True)
    for file in needed:
        _keep(made[file.path], folder / file.name)
    if order.jobs:
        # The order has only an estimate of a size that the engine decides.
        files = [structs.replace(f, size=(folder / f.name).stat().st_size) for f in new.files]
        new = structs.replace(new, files=files)
    manifest.write(folder, new)
    shutil.rmtree(partial)
    head = ", with its draft head" if new.head else ""
    reporter.notify(f"pulled {new.name} ({size(sum(file.size for file in new.all_files))}{head})")


def _keep(made: Path, target: Path) -> None:
    with made.open("rb") as file:
        os.fsync(file.fileno())
    made.replace(target)


def _left(order: Order, file: File) -> int:
    return file.size - downloaded_bytes(file, order.folder / manifest.PARTIAL)


def _check_space(order: Order, needed: list[File]) -> int:
    """The bytes that it takes to get the `needed` files, once the disk is seen to have them."""
    converted = sum(f.size + order.jobs[f.path].scratch_bytes for f in needed if order.jobs)
    total = converted + sum(_left(order, f) for f in (order.sources if order.jobs else needed))
    root = manifest.root()
    free = shutil.disk_usage(next(path for path in [root, *root.parents] if path.exists())).free
    if total > free:
        raise FiresideError(
            f"{order.manifest.name} needs {size(total)} of disk space, and {root} has {size(free)}",
            "free some (see `fireside list`), or set FIRESIDE_HOME to a folder on a larger disk",
        )
    return total


@contextmanager
def _locked(folder: Path, reporter: Reporter) -> Iterator[None]:
    lock = FileLock(manifest.lock_file(folder))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        reporter.notify("waiting for another pull of the same model")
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
