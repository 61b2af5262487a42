"""`fireside cache`: show or empty the disk cache of prompts."""

import typer

from fireside.cli import client
from fireside.cli.options.groups import AsJson
from fireside.cli.terminal.output import note, print_json
from fireside.runtime.core.units import plural, size

commands = typer.Typer()


@commands.callback(invoke_without_command=True)
def show(context: typer.Context, as_json: AsJson = False) -> None:
    """Show or clear the disk cache of prompts.

    It lets a long prompt resume at once after a restart, and so holds prompt text in effect.

    An entry goes after a week without use. `--no-disk-cache` keeps a call out of it.
    """
    from fireside.runtime.engine.cache import disk

    if context.invoked_subcommand is not None:
        return
    disk.remove_expired()
    num_entries, size_bytes = disk.usage()
    if as_json:
        print_json({"folder": str(disk.folder()), "entries": num_entries, "bytes": size_bytes})
    else:
        print(f"{plural(num_entries, 'cached prompt')}, {size(size_bytes)}, in {disk.folder()}")


@commands.command()
def clear() -> None:
    """Forget every cached prompt, on disk and in memory."""
    from fireside.runtime.engine.cache import disk

    _, size_bytes = disk.usage()
    client.forget(None)
    note(f"freed {size(size_bytes)}")
