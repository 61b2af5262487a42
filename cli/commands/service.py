"""`fireside service`: have the user's service manager keep `fireside serve` running."""

import shutil
from typing import Annotated

import typer
from msgspec import ValidationError, convert, structs

from fireside.cli.models.names import ensure_model
from fireside.cli.options.groups import Load, NoDiskCache, Template, existing_file, expand_groups
from fireside.cli.options.serving import (
    ServedName,
    ServingFlags,
    build_access,
    merge_with_config,
    resolve_serving,
)
from fireside.cli.service import environment
from fireside.cli.service.definition import Definition
from fireside.cli.service.launchd import Launchd
from fireside.cli.service.manager import Manager
from fireside.cli.service.systemd import Systemd
from fireside.cli.terminal.output import note, warn
from fireside.runtime.core import config, system
from fireside.runtime.core.errors import FiresideError, InvalidRequest
from fireside.runtime.core.settings import Serving, set_fields
from fireside.runtime.core.text import printable
from fireside.runtime.ipc import discovery

commands = typer.Typer()


@commands.callback(invoke_without_command=True)
def overview(context: typer.Context) -> None:
    """Keep `fireside serve` running, as a service of systemd or launchd. It needs no root."""
    if context.invoked_subcommand is None:
        status()


@commands.command()
@expand_groups
def install(
    context: typer.Context,
    model: ServedName = None,
    *,
    flags: ServingFlags,
    load: Load,
    template: Template,
    no_disk_cache: NoDiskCache = False,
    unset: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Drop an installed option, or `model`. Repeatable."),
    ] = None,
    reset: Annotated[
        bool, typer.Option("--reset", help="Drop all the installed options, and the key.")
    ] = False,
) -> None:
    """Serve now and at each login. Run it again to restart: options that you leave out are kept.

    Examples:
      fireside service install
      fireside service install qwen3.5:4b --port 11434 --keep-alive 600
      fireside service install --unset keep-alive
    """
    from fireside.cli.bindings import ensure_bindings

    manager = _find_manager()
    options = set_fields(flags) | set_fields(load)
    if template:
        options["template"] = existing_file(context.params["template"])
    if no_disk_cache:
        options["no_disk_cache"] = True
    flag_values = {name.replace("_", "-"): _flag_values(value) for name, value in options.items()}
    changes = Definition(None, flag_values, environment.from_shell())
    before = None if reset else manager.read_definition()
    if before:
        environment.require_same_home(before.variables, before.variables | changes.variables)
    # Pulled and set up here, where the user sees the progress.
    changes = structs.replace(changes, model=model and ensure_model(model))
    new_definition = (before or Definition()).apply(changes, unset or [])
    if before:
        environment.require_same_home(before.variables, new_definition.variables)
    resolve_serving(new_definition.model, _serving(new_definition), load, template)
    if name := new_definition.model or config.default_model():
        ensure_model(name)
    ensure_bindings()
    note(f"starting the service in {manager.file}")
    print(f"serving on {manager.install(new_definition)}", flush=True)
    _describe(new_definition)
    earlier_key = before and before.options.get("api-key")
    if earlier_key and earlier_key != new_definition.options.get("api-key"):
        note("the key that it was installed with before is no longer in its options")
    note(manager.lifetime)


@commands.command()
def status() -> None:
    """Say where the service listens, with which options and key. The status is 1 unless it runs."""
    manager = _find_manager()
    if not manager.read_file():
        raise FiresideError("no service is installed", "run `fireside service install`")
    # Only warn: a service may still be running although its file or config.toml is now invalid.
    try:
        definition = manager.read_definition() or Definition()
        environment.apply_folders(definition.variables)
        _describe(definition)
    except FiresideError as error:
        warn(error.message)
    if not (pid := manager.pid()):
        raise FiresideError(
            f"the service in {manager.file} is not running",
            "`fireside logs` may say why, and `fireside service install` starts it again",
        )
    url = discovery.api_urls().get(pid)
    state = f"serving on {url}" if url else "still starting"
    print(printable(f"{state}, as process {pid}, from {manager.file}"))


@commands.command()
def remove() -> None:
    """Stop the service and delete its file. Models and settings stay."""
    manager = _find_manager()
    if not manager.read_file():
        note("no service is installed")
        return
    manager.remove()
    note(f"stopped the service, and removed {manager.file}")


def _find_manager() -> Manager:
    if system.IS_WINDOWS:
        raise FiresideError("Windows has no such service: have Task Scheduler run `fireside serve`")
    if shutil.which("launchctl"):
        return Launchd()
    if shutil.which("systemctl"):
        return Systemd()
    raise FiresideError(
        "this machine has neither systemd nor launchd",
        "have its own service manager run `fireside serve`",
    )


def _flag_values(value: object) -> list[str]:
    """Convert an option's value back to the values of its flag. Paths are already absolute."""
    match value:
        case True:
            return []
        case dict():
            return [f"{name}={path}" for name, path in value.items()]
        case tuple():
            return [",".join(value)]
        case _:
            return [str(value)]


def _serving(definition: Definition) -> Serving:
    values = {
        field: ",".join(definition.options[name]) if definition.options[name] else True
        for field in Serving.__struct_fields__
        if (name := field.replace("_", "-")) in definition.options
    }
    try:
        return convert(values, Serving, strict=False)
    except ValidationError as error:
        hint = "give that option another value, or drop it with --unset"
        raise InvalidRequest(f"an option of the service is wrong: {error}", hint) from None


def _describe(definition: Definition) -> None:
    serving = merge_with_config(_serving(definition))
    note(f"options: {definition.describe()}")
    if serving.api_key:
        source = "it was installed with" if "api-key" in definition.options else "in config.toml"
        note(f"API key: the one {source}")
    else:
        key = build_access(serving).key or "none, so anyone who can reach it may use it"
        note(f"API key: {key}")
