"""Pulls a model into the store. It is listed only once all of its files are complete."""

import errno
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout
from msgspec import structs

from fireside.runtime.core import system
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.units import size
from fireside.runtime.store import library, manifest, trash
from fireside.runtime.store.download import download
from fireside.runtime.store.hub.errors import HUB, translate_errors
from fireside.runtime.store.hub.origin import open_repository
from fireside.runtime.store.hub.plan import PullPlan, plan_pull
from fireside.runtime.store.hub.repository import Repository
from fireside.runtime.store.hub.selection import GpuMemory
from fireside.runtime.store.manifest import File
from fireside.runtime.store.reference import Reference
from fireside.runtime.store.reporter import Quantize, Reporter
from fireside.runtime.store.stored import StoredModel

CHUNK_BYTES = 1 << 20


def pull(
    ref: Reference, reporter: Reporter, gpu_memory: GpuMemory, quantize: Quantize
) -> StoredModel:
    repository = open_repository(ref, reporter.notify)
    plan = plan_pull(repository, ref, gpu_memory)
    for note in plan.notes:
        reporter.notify(note)
    with _translate_write_errors(ref), _lock_folder(plan.folder, reporter):
        _execute(plan, repository, reporter, quantize)
    return next(model for model in library.pulled_models() if model.path.parent == plan.folder)


def dry_run_lines(plan: PullPlan, reporter: Reporter) -> Iterator[str]:
    """Describe what a pull would do, or raise the error that it would end in."""
    yield from plan.notes
    if not (outdated := _outdated_files(plan, reporter)):
        yield f"{plan.manifest.name} is up to date"
        return
    for file in plan.weights or outdated:
        yield f"would download {file.name} ({size(_remaining_bytes(plan, file))})"
    if plan.conversions:
        for file in outdated:
            yield f"would convert it to {file.name} ({size(file.size)})"
    yield f"{plan.manifest.name} would need {size(_check_space(plan, outdated))} of disk space"


def _outdated_files(plan: PullPlan, reporter: Reporter) -> list[File]:
    """List the model's files that are missing from its folder, or differ from the hub's."""
    old = manifest.read(plan.folder)

    def is_stored(file: File) -> bool:
        path = plan.folder / file.name
        if not (old and path.exists()):
            return False
        stat, manifest_stat = path.stat(), (plan.folder / manifest.MANIFEST).stat()
        if plan.conversions:
            # A converted file has no checksum of its own, and its planned size may be an estimate.
            return structs.replace(file, size=stat.st_size) in old.all_files
        if file not in old.all_files or stat.st_size != file.size:
            return False
        # Only a file that was written after its manifest has to be hashed again.
        is_untouched = stat.st_mtime_ns <= manifest_stat.st_mtime_ns
        return is_untouched or _matches_checksum(path, file, reporter)

    return [file for file in plan.manifest.all_files if not is_stored(file)]


def _execute(
    plan: PullPlan, repository: Repository, reporter: Reporter, quantize: Quantize
) -> None:
    folder, staging = plan.folder, plan.folder / manifest.PARTIAL
    old, new, outdated = manifest.read(folder), plan.manifest, _outdated_files(plan, reporter)
    if not outdated:
        reporter.notify(f"{new.name} is up to date")
        return

    trash.empty()
    _check_space(plan, outdated)
    staging.mkdir(parents=True, exist_ok=True)
    # A conversion needs all of its weights, whichever of its outputs is outdated.
    sources = plan.weights or outdated
    staged = {file.path: _fetch_file(repository, file, staging, reporter) for file in sources}
    if plan.conversions:
        weights, staged = staged, {file.path: staging / file.name for file in outdated}
        for file in outdated:
            plan.conversions[file.path].run(weights, staged[file.path], reporter, quantize)

    trash.require_deletable(folder)
    # An update that is cut short here must not leave a listed mix of old and new shards.
    (folder / manifest.MANIFEST).unlink(missing_ok=True)
    # Old files go first: on a Mac, a name that changed only in letter case is the new file's too.
    new_names = {file.name for file in new.all_files}
    old_names = {file.name for file in old.all_files} if old else set()
    for stale in old_names - new_names:
        trash.delete(folder / stale)
    for file in outdated:
        _move_into_place(staged[file.path], folder / file.name)
    if plan.conversions:
        # The plan only estimates the size of a file that llama.cpp quantizes.
        files = [structs.replace(f, size=(folder / f.name).stat().st_size) for f in new.files]
        new = structs.replace(new, files=files)
    manifest.write(folder, new)
    shutil.rmtree(staging)
    head = ", with its draft head" if new.head else ""
    reporter.notify(f"pulled {new.name} ({size(sum(file.size for file in new.all_files))}{head})")


def _fetch_file(repository: Repository, file: File, folder: Path, reporter: Reporter) -> Path:
    """Return the verified file in `folder`. It is named by checksum, so versions never mix."""
    complete, part = folder / file.checksum, folder / f"{file.checksum}.part"
    if complete.exists():
        return complete
    open_stream, label = partial(repository.stream, file.path), f"downloading {file.name}"
    with translate_errors(repository.name):
        download(open_stream, part, reporter, label=label, server=HUB, total_bytes=file.size)
    if not _matches_checksum(part, file, reporter):
        part.unlink()
        raise FiresideError(
            f"{file.name} does not match the hub's checksum, and was thrown away", "pull again"
        )
    system.replace(part, complete)
    return complete


def _matches_checksum(path: Path, file: File, reporter: Reporter) -> bool:
    """Compare with the hub's checksum: a SHA-256 for LFS files, else Git's SHA-1 of the blob."""
    is_lfs = len(file.checksum) == 64
    digest = hashlib.sha256() if is_lfs else hashlib.sha1(b"blob %d\0" % file.size)
    label = f"checking {file.name}"
    reporter.progress(label, 0, file.size)
    with path.open("rb") as data:
        while chunk := data.read(CHUNK_BYTES):
            digest.update(chunk)
            reporter.progress(label, data.tell(), file.size)
    return digest.hexdigest() == file.checksum


def _move_into_place(staged: Path, target: Path) -> None:
    with staged.open("r+b") as file:
        os.fsync(file.fileno())
    trash.delete(target)
    system.replace(staged, target)


def _remaining_bytes(plan: PullPlan, file: File) -> int:
    downloaded = (plan.folder / manifest.PARTIAL).glob(f"{file.checksum}*")
    return file.size - sum(path.stat().st_size for path in downloaded)


def _check_space(plan: PullPlan, outdated: list[File]) -> int:
    """Return the bytes of disk that the `outdated` files need, or raise if too few are free."""
    needed_bytes = sum(_remaining_bytes(plan, file) for file in plan.weights or outdated)
    if plan.conversions:
        needed_bytes += sum(
            file.size + plan.conversions[file.path].scratch_bytes for file in outdated
        )
    root = manifest.root()
    existing_folder = next(path for path in [root, *root.parents] if path.exists())
    free_bytes = shutil.disk_usage(existing_folder).free
    if needed_bytes > free_bytes:
        raise FiresideError(
            f"{plan.manifest.name} needs {size(needed_bytes)} of disk space, "
            f"and {root} has {size(free_bytes)}",
            "free some (see `fireside list`), or set FIRESIDE_HOME to a folder on a larger disk",
        )
    return needed_bytes


def _lock_folder(folder: Path, reporter: Reporter) -> AbstractContextManager[object]:
    lock = FileLock(manifest.lock_file(folder))
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        reporter.notify("waiting for another pull of the same model")
        return lock.acquire()


@contextmanager
def _translate_write_errors(ref: Reference) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = "make it writable, or set FIRESIDE_HOME to a folder that is"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            hint = f"free some space and pull again to go on, or run `fireside rm {ref}`"
        raise FiresideError(f"cannot write to {manifest.root()}: {error.strerror}", hint) from None
