"""`fireside stop`: unload a model, or all of them."""

from pathlib import Path
from typing import Annotated

import typer

from fireside.cli import client
from fireside.cli.models.names import complete_stored, ensure_model
from fireside.cli.terminal.output import note

commands = typer.Typer()


@commands.command()
def stop(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="Only this one.", autocompletion=complete_stored),
    ] = None,
) -> None:
    """Unload a model, or all of them and end the background server."""
    if model and Path(model).is_file():
        model = ensure_model(model)
    unloaded = client.stop(model)
    note(f"unloaded {', '.join(unloaded)}" if unloaded else "no model was loaded")
