"""`fireside rm`: delete models that fireside pulled, and names that it gave."""

from typing import Annotated

import typer

from fireside.cli.models.names import complete_stored
from fireside.cli.terminal.output import for_each_name, note
from fireside.runtime.core.units import size
from fireside.runtime.store import added

commands = typer.Typer()


@commands.command()
def rm(
    models: Annotated[
        list[str], typer.Argument(help="The models' names.", autocompletion=complete_stored)
    ],
) -> None:
    """Delete models that fireside pulled, what an unfinished pull left, or a name from `add`."""
    for_each_name(models, _remove, "removed")


def _remove(name: str) -> None:
    from fireside.runtime.store.remove import remove

    if added.remove(name):
        note(f"removed the name {name}; its file stays")
    else:
        note(f"removed {name}, which freed {size(remove(name))}")
