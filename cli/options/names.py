"""From the name that a user types to a model on this machine, which is pulled if it is missing."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from fireside.cli.inputs.files import utf8
from fireside.cli.terminal.reporters import PullReporter
from fireside.runtime.core import config
from fireside.runtime.core.errors import FiresideError, NotFound
from fireside.runtime.store import catalogue, library, reference
from fireside.runtime.store.reporter import Reporter
from fireside.runtime.store.stored import StoredModel


def ensure(name: str) -> str:
    """The name to give the server for what the user typed, once that model is on this machine."""
    if name in config.preset_names():
        preset = config.preset(name)
        _present(without_adapter(preset.model))
        if preset.load.draft:
            _present(preset.load.draft)
        return name
    base = without_adapter(name)
    return _present(name).name if base == name else ensure(base) + name.removeprefix(base)


def complete_model(incomplete: str) -> list[str]:
    names = complete_stored("")
    with suppress(FiresideError):
        names += config.preset_names()
    names += catalogue.entries()
    return [name for name in dict.fromkeys(names) if name.lower().startswith(incomplete.lower())]


def complete_stored(incomplete: str) -> list[str]:
    return [model.name for model in library.models() if model.name.startswith(incomplete)]


Model = Annotated[str, typer.Argument(help="A model's name.", autocompletion=complete_model)]


def without_adapter(name: str) -> str:
    base, _, adapter = name.rpartition("+")
    return name if not base or "/" in adapter or name.lower().endswith(".gguf") else base


def preset_of(name: str) -> config.Preset:
    """The settings that come with a stored model's name or a preset's, as the server finds them."""
    model = find(without_adapter(config.preset(name).model))
    return config.read().preset(name, model.modelfile.settings)


def _is_path(name: str) -> bool:
    # OWNER/REPO/FILE.gguf and OWNER/REPO:FILE.gguf are names on the hub that look like paths.
    may_be_on_hub = len(re.split("[/:]", name)) > 2
    if name.lower().endswith(".gguf") and (not may_be_on_hub or os.access(name, os.F_OK)):
        return True
    return name.startswith(("/", "./", "../", "~/"))


def find(name: str) -> StoredModel:
    if _is_path(name):
        name = config.absolute(name, Path.cwd())
    return library.find(utf8(name, name))


def locate(name: str) -> StoredModel | reference.Reference:
    """The stored model, or else the one on the hub that the name stands for."""
    try:
        return find(name)
    except NotFound:
        # A prompt given in a model's place may hold a slash, and is not worth a pull.
        wanted = None if _is_path(name) or " " in name else reference.parse(name)
        if not wanted:
            raise
    return wanted


def _present(name: str) -> StoredModel:
    found = locate(name)
    if isinstance(found, StoredModel):
        return found
    from fireside.cli.engine import engine_meanwhile

    with engine_meanwhile() as wait_for_engine:
        return pull_with_progress(found, wait_for_engine)


def pull_with_progress(
    wanted: reference.Reference, wait_for_engine: Callable[[], None]
) -> StoredModel:
    """`wait_for_engine` is called only if the model has to be quantized by the engine."""
    from fireside.runtime.install.probe import gpu_memory
    from fireside.runtime.install.quantize import quantize
    from fireside.runtime.store.hub.pull import pull

    def quantize_when_ready(source: Path, target: Path, quant: str, reporter: Reporter) -> None:
        wait_for_engine()
        quantize(source, target, quant, reporter)

    return pull(wanted, PullReporter(), gpu_memory, quantize_when_ready)
