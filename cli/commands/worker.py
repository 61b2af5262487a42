"""`fireside worker`: offer this machine's devices to a fireside on another."""

import os
from typing import Annotated

import typer

from fireside.cli.options.serving import PrintKey, key_for_stderr
from fireside.cli.terminal.output import note, show_notice, warn
from fireside.runtime.core import config, keys, system
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.units import size
from fireside.runtime.workers import NO_WORKERS_ON_WINDOWS

commands = typer.Typer()


@commands.command()
def worker(
    host: Annotated[str, typer.Option(help="The IPv4 address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 50052,
    memory: Annotated[
        float | None,
        typer.Option(metavar="GB", min=0.001, max=1e6, help="Offer at most this on each device."),
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, max=512, help="CPU threads.")] = None,
    print_key: PrintKey = False,
) -> None:
    """Offer this machine's GPUs, or else its CPU, to a fireside that is given --workers.

    Callers need its key: FIRESIDE_WORKER_KEY, `worker_key` in config.toml, or one that it makes.
    """
    if system.IS_WINDOWS:
        raise FiresideError(NO_WORKERS_ON_WINDOWS)
    import socket

    from fireside.cli.bindings import ensure_bindings
    from fireside.runtime.core import hardware
    from fireside.runtime.core.paths import cache_dir
    from fireside.runtime.install import probe

    configured_key = (
        keys.from_environment(keys.WORKER_VARIABLE) or config.read().defaults.load.worker_key
    )
    key = keys.for_workers(configured_key)
    if print_key:
        print(key)
        return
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
            f"a worker's traffic is not encrypted: whoever can read what goes to {host}:{port} can "
            "recover prompts. An SSH tunnel to a worker on 127.0.0.1 prevents that"
        )
    ensure_bindings()
    # Broken bindings would crash the imports below, so try them in a child process first.
    probe.probe()
    from fireside.runtime.llama.rpc_server import RpcServer
    from fireside.runtime.workers.server import Worker
    from fireside.runtime.workers.weight_cache import WeightCache

    max_device_bytes = None if memory is None else int(memory * 1e9)
    cache = WeightCache(cache_dir() / "worker" / str(port))
    server = RpcServer(cache.folder, threads or hardware.num_cores(), max_device_bytes)
    offered = ", ".join(
        f"{size(device.usable_bytes)} on {device.name}" for device in server.devices()
    )
    if configured_key is None:
        note(f"the workers' key: {key_for_stderr(key, 'worker')}")
        note(
            f"on another machine, give it as {keys.WORKER_VARIABLE}, or `worker_key` in config.toml"
        )
    if server.kernel_status:
        show_notice(server.kernel_status.notice())
    note(f"listening on {host}:{port}, offering {offered}")
    try:
        Worker(server, cache, key).serve(listener)
    except KeyboardInterrupt:
        # ggml's server cannot be stopped, and may crash if Python is torn down around it.
        os._exit(130)
