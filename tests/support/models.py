"""Real models, pulled once for all test runs, and a way to put any GGUF in a test's store."""

import os
import shutil
from pathlib import Path

import pytest

from fireside.runtime.core import system
from fireside.runtime.store import library, manifest
from fireside.runtime.store.header import read_header
from fireside.runtime.store.reference import parse
from tests.conftest import fireside
from tests.support.sources import CACHE

# Both are read on import, before any test changes HOME or points HF_ENDPOINT at a mock.
_ENVIRONMENT = dict(os.environ)
_CACHE = CACHE / "home"


def real_model(name):
    """The GGUF file of a short name such as `smollm2:135m`. Treat it as read-only."""
    return _pull_once(name).path


def real_projector(name):
    return _pull_once(name).projector


def _pull_once(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FIRESIDE_HOME", str(_CACHE))
        if not library.find_among(library.pulled_models(), name):
            # Pulls take a lock, so test processes may all get here at once.
            pull = fireside("pull", name, env=_ENVIRONMENT | {"FIRESIDE_HOME": str(_CACHE)})
            assert pull.returncode == 0, pull.stderr
        return library.find(name)


def install(path, name, projector=None):
    """Store the GGUF at `path` in the current home as `name`, and return that name.

    The name is `owner/repo`, `owner/repo:QUANT` or a short name.
    """
    reference = parse(name)
    header = read_header(Path(path))
    quant = reference.quant or header.quant
    folder = manifest.folder_for(reference.repo, quant or "model")
    folder.mkdir(parents=True, exist_ok=True)
    files = [_copy_or_link(part, folder) for part in header.files]
    projector_file = _copy_or_link(Path(projector), folder) if projector else None
    manifest.write(folder, manifest.Manifest(name, reference.repo, quant, files, projector_file))
    return name


def _copy_or_link(path, folder):
    target = folder / path.name
    target.unlink(missing_ok=True)
    # Tests may damage a small model's copy; real ones are too large to copy each time.
    if path.stat().st_size < 10_000_000:
        shutil.copy(path, target)
    elif system.IS_WINDOWS:
        target.hardlink_to(path)
    else:
        target.symlink_to(path.resolve())
    return manifest.File(path.name, path.stat().st_size, "")


def real_file(repo, name):
    """One of a repository's own files, to check a converted model against."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repo, name, cache_dir=_CACHE.parent / "hub"))
