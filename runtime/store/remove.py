"""Deletes a model that fireside pulled, and never another tool's file."""

import shutil
from pathlib import Path

from filelock import FileLock, Timeout

from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.model_name import ModelName
from fireside.runtime.store import catalogue, library, manifest, trash
from fireside.runtime.store.reference import Reference, parse
from fireside.runtime.store.stored import PULLED

REMOVAL_HINTS = {
    "added": "remove it by the name that `fireside list` shows",
    "huggingface": "use `hf cache rm`",
    "ollama": "use `ollama rm`",
    "lmstudio": "delete it in LM Studio",
    "file": "delete the file yourself",
}


def remove(name: str) -> int:
    """Delete the model, or else the unfinished pulls of that name. Returns the bytes freed."""
    trash.empty()
    pulled = library.pulled_models()
    if model := library.find_among(pulled, name):
        matches = [each.name for each in pulled if library.find_among([each], name)]
        if len(matches) > 1 and name.lower() not in map(str.lower, matches):
            raise FiresideError(
                f"{name} could be several models", f"name one: {', '.join(matches)}"
            )
        return _delete_folder(model.path.parent)
    ref = None if ModelName(name).is_path else parse(name)
    if ref and (unfinished := _unfinished_pulls(ref)):
        return sum(map(_delete_folder, unfinished))
    model = library.find(name)
    if model.source == PULLED:
        return _delete_folder(model.path.parent)
    raise FiresideError(f"fireside did not pull {name}, so it stays", REMOVAL_HINTS[model.source])


def _unfinished_pulls(ref: Reference) -> list[Path]:
    found = []
    for repo in filter(None, [ref.repo, catalogue.original_repo(ref.repo)]):
        prefix = manifest.folder_for(repo, "").name
        exact = manifest.folder_for(repo, ref.quant, ref.revision)
        found += [
            folder
            for folder in manifest.root().glob(f"{prefix}*")
            if (folder == exact or not ref.quant) and not manifest.read(folder)
        ]
    return found


def _delete_folder(folder: Path) -> int:
    """Delete a model's folder, and return the bytes freed."""
    try:
        with FileLock(manifest.lock_file(folder), blocking=False):
            freed_bytes = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            trash.require_deletable(folder)
            # The manifest goes first, so that a removal that is cut short leaves nothing listed.
            (folder / manifest.MANIFEST).unlink(missing_ok=True)
            for file in filter(Path.is_file, folder.iterdir()):
                trash.delete(file)
            shutil.rmtree(folder)
    except Timeout:
        raise FiresideError("that model is being pulled", "stop the pull first") from None
    return freed_bytes
