"""The commands about this machine: setup, doctor and worker."""

import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from fireside.cli.output import note, tell, warn
from fireside.runtime.errors import FiresideError
from fireside.runtime.units import size

commands = typer.Typer()


@commands.command()
def setup(
    backend: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="cuda, rocm, vulkan, metal or cpu. Left out, as the driver says."
        ),
    ] = None,
    prebuilt: Annotated[
        bool, typer.Option("--prebuilt", help="Fetch a wheel from the bindings' author instead.")
    ] = False,
) -> None:
    """Build the engine for this machine's processor and GPU, and install it."""
    from fireside.cli import client
    from fireside.runtime.setup import Installer, choose

    engine = Installer(tell, _progress()).install(choose(backend), prebuilt)
    devices = ", ".join(f"{gpu.name} ({gpu.description})" for gpu in engine.gpus)
    note(f"the engine is ready, and runs on {devices or 'the CPU'}")
    if client.ps():
        note("models that are loaded keep the old engine until: fireside stop")


def _progress() -> Callable[[int], None]:
    """One line that counts up on a terminal; elsewhere a line for each tenth."""
    terminal = sys.stderr.isatty()
    step, shown = 1 if terminal else 10, 0

    def show(percent: int) -> None:
        nonlocal shown
        if percent // step > shown // step:
            shown = percent
            end = "\r" if terminal and percent < 100 else "\n"
            print(f"compiling: {percent}%", end=end, file=sys.stderr, flush=True)

    return show


@commands.command()
def doctor() -> None:
    """Check the engine, devices, memory, models and server, and say how to mend what is wrong."""
    from fireside.cli.doctor import examine

    if not examine():
        raise typer.Exit(1)


@commands.command()
def worker(
    host: Annotated[str, typer.Option(help="The IPv4 address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 50052,
    memory: Annotated[
        float | None,
        typer.Option(metavar="GB", min=0.001, max=1e6, help="Offer at most this on each device."),
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, max=512, help="CPU threads.")] = None,
) -> None:
    """Offer this machine's GPUs, or else its CPU, to a fireside that is given --workers."""
    import socket

    from fireside.runtime import machine, setup
    from fireside.runtime.paths import cache_dir

    try:
        listener = socket.create_server((host, port))
    except (OSError, UnicodeError) as error:
        raise FiresideError(
            f"cannot listen on {host}:{port}: {error}",
            "choose another --port, or a --host that is an IPv4 address of this machine",
        ) from None
    host, port = listener.getsockname()
    if not host.startswith("127."):
        warn(
            f"RPC has no authentication or encryption: whoever can reach {host}:{port} can run "
            "code on this machine. An SSH tunnel to a worker on 127.0.0.1 is safer"
        )
    # A broken engine is named here, where importing it would crash.
    setup.probe()
    from fireside.runtime.llama.worker import Worker

    limit = None if memory is None else int(memory * 1e9)
    server = Worker(cache_dir() / "worker" / str(port), threads or machine.cores(), limit)
    offered = ", ".join(f"{size(device.room)} on {device.name}" for device in server.devices())
    note(f"listening on {host}:{port}, offering {offered}")
    try:
        server.serve(listener)
    except KeyboardInterrupt:
        # ggml's server cannot be stopped, and may crash if Python is torn down around it.
        os._exit(130)
