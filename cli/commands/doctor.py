"""`fireside doctor`: each check yields its findings, and raises an error for a problem."""

import os
import platform
import shutil
from collections.abc import Iterator

import typer

from fireside.cli import client
from fireside.cli.terminal.output import user_error
from fireside.runtime import VERSION
from fireside.runtime.core import bindings, config, gpu_driver, hardware, logfile, paths
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.text import printable
from fireside.runtime.core.units import plural, size
from fireside.runtime.install import probe, toolchains
from fireside.runtime.ipc import discovery
from fireside.runtime.store import library

Findings = Iterator[tuple[str, str]]


commands = typer.Typer()


@commands.command()
def doctor() -> None:
    """Check the engine, devices, memory, models and server, and say how to mend what is wrong."""
    all_passed = True
    for check in (_system, _engine, _store, _config, _server):
        try:
            for topic, text in check():
                _print(topic, text)
        except (FiresideError, OSError) as error:
            all_passed = False
            problem = user_error(error)
            _print("PROBLEM", problem.message)
            if problem.hint:
                _print("", problem.hint)
    if not all_passed:
        raise typer.Exit(1)


def _print(topic: str, text: str) -> None:
    print(f"{topic:<10}{printable(text)}", flush=True)


def _system() -> Findings:
    system = f"{platform.system()} {platform.machine()}"
    yield "fireside", f"{VERSION} on Python {platform.python_version()}, {system}"
    yield "cores", f"{hardware.num_cores()} to use"
    yield "memory", f"{size(hardware.free_memory())} free of {size(hardware.total_memory())}"


def _engine() -> Findings:
    if not (folder := bindings.find()):
        yield "engine", "not set up yet; the first chat does that, and so does: fireside setup"
        return
    engine = probe.probe()
    yield "engine", f"{bindings.PACKAGE} {bindings.VERSION}, in {folder}"
    rpc = "with RPC" if engine.rpc else "without RPC, which workers need"
    yield "build", f"{' '.join(engine.cpu_features())}, {rpc}"
    if unused := engine.missing_cpu_features():
        missing = toolchains.missing_package(gpu_driver.gpu_backend())
        advice = f"{f'install {missing}, then ' if missing else ''}run: fireside setup --compile"
        yield "faster", f"the engine does not use this processor's {', '.join(unused)}; {advice}"
    if not engine.kernels.hint:
        yield "kernels", str(engine.kernels)
    yield from _gpus(engine)
    if engine.kernels.hint:
        raise FiresideError(str(engine.kernels), engine.kernels.hint)


def _gpus(engine: probe.BindingsReport) -> Findings:
    for gpu in engine.gpus:
        yield "GPU", f"{gpu.name}: {gpu.description}, {gpu.kind}, room for {size(gpu.usable_bytes)}"
    if engine.gpus:
        return
    backend = gpu_driver.gpu_backend()
    if backend != "cpu":
        raise FiresideError(
            f"this machine has a GPU with a {backend} driver, but the engine does not use it",
            f"run: fireside setup --backend {backend}",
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
    state = plural(len(config.preset_names()), "preset") if file.exists() else "not written yet"
    yield "config", f"{file}, {state}"


def _server() -> Findings:
    addresses = discovery.api_urls()
    for pid, url in addresses.items():
        yield "HTTP", f"{url}, served by process {pid}"
    if not addresses:
        yield "HTTP", "not served; `fireside serve` does that"
    yield "log", f"{logfile.path()}; `fireside logs` shows it"
    connection = discovery.connect()
    if connection is None:
        yield "server", "not running; it starts when it is needed"
        return
    connection.socket.close()
    yield "server", f"running as process {connection.server.pid}"
    for model in client.ps():
        yield "loaded", f"{model.name} on {model.device}, {size(model.memory_used)}"
