"""`fireside list`: the models on this machine, and the presets."""

import sys
import time
from typing import Annotated

import typer

from fireside.cli.options.groups import AsJson
from fireside.cli.terminal.output import note, print_json, table, warn
from fireside.runtime.core import config
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.core.paths import config_file
from fireside.runtime.core.units import size
from fireside.runtime.store import library

commands = typer.Typer()


@commands.command("list")
def list_models(
    as_json: AsJson = False,
    presets: Annotated[bool, typer.Option("--presets", help="List only the presets.")] = False,
) -> None:
    """List the models on this machine, and the presets (also `ls`)."""
    if presets:
        _list_presets(as_json)
        return
    _list_models(as_json)
    try:
        names = [] if as_json else config.preset_names()
    except FiresideError as error:
        warn(str(error))
        return
    if names and sys.stdout.isatty():
        print()
        _list_presets(as_json)
    elif names:
        # Scripts take each row of a pipe for a stored model.
        note(f"presets: {', '.join(names)} (--presets lists them)")


def _list_models(as_json: bool) -> None:
    from fireside.runtime.store.details import summary

    rows = [summary(model) for model in library.models()]
    if as_json:
        print_json(rows)
    elif not rows:
        note("no model is stored yet; try `fireside pull smollm2`")
    else:
        lines = [["NAME", "SIZE", "QUANT", "SOURCE", "MODIFIED"]]
        for row in rows:
            day = time.strftime("%Y-%m-%d", time.localtime(row.modified))
            lines.append([row.name, size(row.size), row.quant or "-", row.source, day])
        print(*table(lines), sep="\n")


def _list_presets(as_json: bool) -> None:
    file = config.read()
    if as_json:
        print_json([{"name": name} | preset.settings() for name, preset in file.presets.items()])
    elif not file.presets:
        note(f"there is no preset yet; add a [presets.NAME] table to {config_file()}")
    else:
        defaults = file.defaults.settings()
        lines = [["PRESET", "MODEL", "SETS"]]
        for name, preset in file.presets.items():
            overrides = [
                k for k, v in preset.settings().items() if k != "model" and v != defaults.get(k)
            ]
            lines.append([name, preset.model, ", ".join(overrides) or "-"])
        print(*table(lines), sep="\n")
