"""The bindings' pinned source distribution, which holds real chat templates and vocabularies."""

import os
import subprocess
import sys
import tarfile
import tempfile
from functools import cache
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from fireside.runtime.core import bindings
from fireside.runtime.install.compile import pinned_source

# Found on import, before any test moves HOME.
CACHE = Path(os.environ.get("FIRESIDE_TEST_CACHE") or user_cache_path("fireside-tests"))
HOME = Path.home()


@cache
def engine_source():
    """The folder of llama.cpp's source, downloaded and unpacked once for all test runs."""
    folder = CACHE / bindings.DIST_NAME
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "source.lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                with tarfile.open(_download(Path(scratch))) as archive:
                    archive.extractall(scratch, filter="data")
                Path(scratch, folder.name).rename(folder)
    return folder / "vendor" / "llama.cpp"


def template_names():
    return sorted(path.stem for path in (engine_source() / "models/templates").glob("*.jinja"))


def real_template(name):
    """The text of a real chat template, such as `Qwen-Qwen3-0.6B`."""
    path = engine_source() / "models/templates" / f"{name.removesuffix('.jinja')}.jinja"
    return path.read_text(encoding="utf-8")


def real_vocabulary(name):
    """The path of a GGUF that holds only a real vocabulary, such as `gemma-4`."""
    return engine_source() / "models" / f"ggml-vocab-{name}.gguf"


def _download(folder):
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder]
    command += pinned_source(folder)
    # pip's own settings lie in the real home.
    subprocess.run(command, check=True, env=os.environ | {"HOME": str(HOME)})
    return next(folder.glob("*.tar.gz"))
