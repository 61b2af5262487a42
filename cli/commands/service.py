"""`fireside service`: have the user's service manager keep `fireside serve` running."""

from collections.abc import Iterator

import typer
from msgspec import structs

from fireside.cli.options.groups import DiskCache, Load, Template, existing_file, grouped
from fireside.cli.options.names import ensure
from fireside.cli.options.serving import ServedName, ServingFlags, settled
from fireside.cli.service.install import find_manager, installed
from fireside.cli.service.install import install as install_service
from fireside.cli.terminal.output import note
from fireside.runtime.core import config
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.settings import given
from fireside.runtime.core.text import printable
from fireside.runtime.ipc import background

commands = typer.Typer()
service = typer.Typer()
commands.add_typer(service, name="service")


@service.callback(invoke_without_command=True)
def overview(context: typer.Context) -> None:
    """Keep `fireside serve` running, as a service of systemd or launchd. It needs no root."""
    if context.invoked_subcommand is None:
        status()


@service.command()
@grouped
def install(
    context: typer.Context,
    model: ServedName = None,
    *,
    flags: ServingFlags,
    load: Load,
    template: Template,
    disk_cache: DiskCache,
) -> None:
    """Serve with these options, now and at each login. Run it again to change them or restart.

    Examples:
      fireside service install
      fireside service install qwen3.5:4b --port 11434 --keep-alive 600
    """
    from fireside.cli.engine import ensure_engine

    manager = find_manager()
    settled(model, flags, load, template)
    # Pulled and set up here, where the user sees the progress.
    wanted = model or config.default_model()
    name = wanted and ensure(wanted)
    ensure_engine()
    options = given(structs.replace(flags, api_key=None)) | given(load)
    if template:
        options["template"] = existing_file(context.params["template"])
    if not disk_cache:
        options["no_disk_cache"] = True
    note(f"starting the service in {manager.file}")
    url = install_service(manager, [*([name] if model else []), *_flags(options)], flags.api_key)
    print(f"serving on {url}")
    note(manager.lifetime)


@service.command()
def status() -> None:
    """Say whether the service runs, and where it listens. The status is 1 unless it runs."""
    manager = find_manager()
    if not installed(manager):
        raise FiresideError("no service is installed", "run `fireside service install`")
    if not (process := manager.process()):
        raise FiresideError(
            f"the service in {manager.file} is not running",
            "`fireside logs` may say why, and `fireside service install` starts it again",
        )
    url = background.addresses().get(process)
    state = f"serving on {url}" if url else "still starting, or serving another FIRESIDE_HOME"
    print(printable(f"{state}, as process {process}, from {manager.file}"))


@service.command()
def remove() -> None:
    """Stop the service and delete its file. Models and settings stay."""
    manager = find_manager()
    if not installed(manager):
        note("no service is installed")
        return
    manager.remove()
    note(f"stopped the service, and removed {manager.file}")


def _flags(options: dict[str, object]) -> Iterator[str]:
    """Checked options as flags again. Their paths are absolute by now."""
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        match value:
            case True:
                yield flag
            case dict():
                yield from (f"{flag}={key}={path}" for key, path in value.items())
            case tuple():
                yield f"{flag}={','.join(value)}"
            case _:
                yield f"{flag}={value}"
