"""`fireside setup`: fetch or compile the bindings for this machine."""

import os
from contextlib import suppress
from typing import Annotated

import typer

from fireside.cli.terminal.output import note, show_notice, warn
from fireside.runtime.core.errors import EngineError, InvalidRequest

commands = typer.Typer()


@commands.command()
def setup(
    backend: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="cuda, rocm, vulkan, metal or cpu. Left out, as the driver says."
        ),
    ] = None,
    compiled: Annotated[
        bool, typer.Option("--compile", help="Build it for this processor, with workers.")
    ] = False,
    prebuilt: Annotated[
        bool, typer.Option("--prebuilt", help="Take a prebuilt one even if one was compiled.")
    ] = False,
) -> None:
    """Fetch or compile the engine for this machine. The first chat does this by itself."""
    from fireside.cli import client
    from fireside.cli.terminal.reporters import SetupReporter
    from fireside.runtime.core import bindings
    from fireside.runtime.install import probe, toolchains, zig
    from fireside.runtime.install.candidates import Source
    from fireside.runtime.install.context import BuildContext
    from fireside.runtime.install.setup import Installer

    if compiled and prebuilt:
        raise InvalidRequest("--compile and --prebuilt are opposites", "pass one of them")
    if compiled and not toolchains.can_compile():
        raise InvalidRequest(
            "fireside does not compile the engine on Windows", "leave out --compile, or use WSL"
        )
    preferred: Source | None = None
    if compiled:
        preferred = "compiled"
    elif prebuilt:
        preferred = "prebuilt"
    with SetupReporter() as reporter:
        installer = Installer(BuildContext(reporter))
        report = installer.install(toolchains.choose_backend(backend), preferred)
        if zig.build_now(reporter):
            report = probe.probe()
        if report.gpus:
            reporter.progress("Timing the devices")
            # Without a timing, only the forecasts of speed are poorer.
            with suppress(EngineError):
                probe.time_devices()
    show_notice(report.kernels.notice())
    if os.environ.get(bindings.ENV_VAR):
        warn(f"{bindings.ENV_VAR} names another engine; unset it to use this one")
    elif client.ps():
        note("models that are loaded keep the old engine until: fireside stop")
