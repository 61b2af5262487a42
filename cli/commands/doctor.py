"""The checks of `fireside doctor`. Each yields what it finds, and raises what is wrong."""

import importlib.metadata
import os
import platform
import re
import shutil
from collections.abc import Iterator

from fireside.cli import client
from fireside.cli.output import explained, printable
from fireside.runtime import VERSION, background, config, machine, paths, setup
from fireside.runtime.errors import FiresideError
from fireside.runtime.store import library
from fireside.runtime.units import size

Findings = Iterator[tuple[str, str]]


def examine() -> bool:
    """Print every check's findings, and return whether all is well."""
    well = True
    for check in (_system, _engine, _store, _config, _server):
        try:
            for topic, text in check():
                _print(topic, text)
        except (FiresideError, OSError) as error:
            well = False
            problem = explained(error) if isinstance(error, OSError) else error
            _print("PROBLEM", problem.message)
            if problem.hint:
                _print("", problem.hint)
    return well


def _print(topic: str, text: str) -> None:
    print(f"{topic:<10}{printable(text)}", flush=True)


def _system() -> Findings:
    system = f"{platform.system()} {platform.machine()}"
    yield "fireside", f"{VERSION} on Python {platform.python_version()}, {system}"
    yield "cores", f"{machine.cores()} to use"
    yield "memory", f"{size(machine.free_memory())} free of {size(machine.total_memory())}"


def _engine() -> Findings:
    engine = setup.probe()
    features = " ".join(re.findall(r"(\w+) = 1\b", engine.features))
    yield "engine", f"{setup.ENGINE} {importlib.metadata.version(setup.ENGINE)}"
    yield "build", f"{features}, {'with RPC' if engine.rpc else 'without RPC, which workers need'}"
    for gpu in engine.gpus:
        yield "GPU", f"{gpu.name}: {gpu.description}, {gpu.kind}, room for {size(gpu.room)}"
    if engine.gpus:
        return
    backend = machine.gpu_backend()
    if backend != "cpu":
        missing = setup.missing_toolchain(backend)
        first = f"install {missing}, then " if missing else ""
        raise FiresideError(
            f"this machine has a GPU with a {backend} driver, but the engine does not use it",
            f"{first}run: fireside setup --backend {backend}",
        )
    yield "GPU", "no driver found, so models run on the CPU"


def _store() -> Findings:
    models, folder = library.models(), paths.data_dir()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    yield "models", f"{len(models)} found, {size(sum(model.size for model in models))}"
    yield "store", f"{folder}, {size(shutil.disk_usage(nearest).free)} free"
    if not os.access(nearest, os.W_OK):
        raise FiresideError(
            f"{nearest} is read-only, so no model can be pulled and no chat saved",
            "make it writable, or set FIRESIDE_HOME to a folder that is",
        )


def _config() -> Findings:
    file = paths.config_file()
    presets = config.preset_names()
    yield "config", f"{file}, {f'{len(presets)} presets' if file.exists() else 'not written yet'}"


def _server() -> Findings:
    connection = background.connect(start=False)
    if connection is None:
        yield "server", "not running; it starts when it is needed"
        return
    connection.close()
    yield "server", f"running on {background.socket_path()}"
    for model in client.ps():
        yield "loaded", f"{model.name} on {model.device}, {size(model.memory)}"
