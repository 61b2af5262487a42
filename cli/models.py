"""The commands that manage stored models, and the step from what a user types to a model."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from fireside.cli.options import AsJson
from fireside.cli.output import note, print_json, printable, report, table, warn
from fireside.runtime import config
from fireside.runtime.errors import FiresideError, NotFound
from fireside.runtime.store import catalogue, library, reference
from fireside.runtime.store.stored import StoredModel
from fireside.runtime.units import size

commands = typer.Typer()


def ensure(name: str) -> str:
    """The name to give the server for what the user typed, once that model is on this machine."""
    if name in config.preset_names():
        preset = config.preset(name)
        _present(_without_adapter(preset.model))
        if preset.load.draft:
            _present(preset.load.draft)
        return name
    base = _without_adapter(name)
    return _present(name).name if base == name else ensure(base) + name.removeprefix(base)


def complete_model(incomplete: str) -> list[str]:
    names = complete_stored("")
    with suppress(FiresideError):
        names += config.preset_names()
    names += catalogue.entries()
    return [name for name in dict.fromkeys(names) if name.lower().startswith(incomplete.lower())]


def complete_stored(incomplete: str) -> list[str]:
    return [model.name for model in library.models() if model.name.startswith(incomplete)]


def offer() -> str:
    """Ask a user who has no model which one to start with."""
    from fireside.runtime.store.choice import suggestions

    offered = suggestions()
    names = list(offered)
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        raise NotFound(
            "no model is stored yet",
            f"run `fireside pull {names[0]}`; these fit this machine: {', '.join(names)}",
        )
    print("No model is stored yet. These fit this machine:\n", file=sys.stderr)
    for number, (name, entry) in enumerate(offered.items(), 1):
        row = f"  {number}  {name:<16}{size(entry.gigabytes * 1e9):>8}  {entry.about}"
        print(row, file=sys.stderr)
    numbered = {str(number): name for number, name in enumerate(names, 1)}
    while True:
        # typer's prompt would turn Ctrl-C into a failure.
        try:
            print("\nPull which (a number or any name) [1]: ", end="", file=sys.stderr, flush=True)
            answer = input().strip() or "1"
        except (EOFError, KeyboardInterrupt):
            print(file=sys.stderr)
            raise KeyboardInterrupt from None
        if answer.isdigit() and answer not in numbered:
            note(f"the numbers go from 1 to {len(names)}")
            continue
        try:
            return ensure(numbered.get(answer, answer))
        except FiresideError as error:
            report(error)


Model = Annotated[str, typer.Argument(help="A model's name.", autocompletion=complete_model)]


@commands.command()
def pull(model: Model) -> None:
    """Download a model from the Hugging Face hub, or bring it up to date.

    MODEL is a short name, OWNER/REPO, OWNER/REPO:QUANT, OWNER/REPO/FILE.gguf or a hub URL.

    Examples:
      fireside pull smollm2
      fireside pull unsloth/Qwen3.5-9B-GGUF:Q6_K
    """
    wanted = reference.parse(_without_adapter(config.preset(model).model))
    if not wanted:
        nearest = library.nearest(model, list(catalogue.repos()))
        hint = f"{reference.FORMS}; the short names are {', '.join(catalogue.entries())}"
        raise NotFound(
            f"{model!r} is not a short name", f"did you mean {nearest}? {hint}" if nearest else hint
        )
    _pull(wanted)


@commands.command("list")
def list_models(as_json: AsJson = False) -> None:
    """List the models on this machine (also `ls`)."""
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


commands.command("ls", hidden=True)(list_models)


@commands.command()
def show(
    model: Model,
    as_json: AsJson = False,
    print_template: Annotated[
        bool, typer.Option("--print-template", help="Print only its chat template.")
    ] = False,
) -> None:
    """Describe a model: its size, quant and context, and what it can do."""
    from fireside.runtime.store.details import details
    from fireside.runtime.store.header import read_header

    found = _find(_without_adapter(config.preset(model).model))
    if print_template:
        template = read_header(found.path).template
        if template is None:
            raise NotFound(f"{found.name} has no chat template", "chat uses ChatML, or --template")
        print(printable(template) if sys.stdout.isatty() else template, end="")
        return
    facts = details(found)
    if facts.template_error:
        warn(facts.template_error)
    if as_json:
        print_json(facts)
        return
    lines = [
        ["name", facts.name],
        ["architecture", facts.architecture],
        ["parameters", f"{facts.parameters:,}"],
        ["size", size(facts.size)],
        ["quant", facts.quant or "-"],
        ["context", f"{facts.context:,}"],
        ["thinks", "yes" if facts.thinks else "no"],
        ["tools", facts.tools or "no"],
        ["images", "yes" if facts.vision else "no"],
        ["embeddings", "yes" if facts.embeddings else "no"],
        ["source", facts.source],
        ["path", facts.path],
    ]
    print(*table(lines), sep="\n")


@commands.command()
def rm(
    models: Annotated[
        list[str], typer.Argument(help="The models' names.", autocompletion=complete_stored)
    ],
) -> None:
    """Delete models that fireside pulled, or what an unfinished pull left."""
    from fireside.runtime.store.remove import remove

    for name in models:
        note(f"removed {name}, which freed {size(remove(name))}")


def _without_adapter(name: str) -> str:
    base, _, adapter = name.rpartition("+")
    return name if not base or "/" in adapter or name.lower().endswith(".gguf") else base


def _is_path(name: str) -> bool:
    # OWNER/REPO/FILE.gguf is the one name on the hub that looks like a path.
    if name.lower().endswith(".gguf") and (name.count("/") < 2 or os.access(name, os.F_OK)):
        return True
    return name.startswith(("/", "./", "../", "~/"))


def _find(name: str) -> StoredModel:
    return library.find(str(Path(name).expanduser().absolute()) if _is_path(name) else name)


def _present(name: str) -> StoredModel:
    try:
        return _find(name)
    except NotFound:
        # A prompt given in a model's place may hold a slash, and is not worth a pull.
        wanted = None if _is_path(name) or " " in name else reference.parse(name)
        if not wanted:
            raise
    return _pull(wanted)


def _pull(wanted: reference.Reference) -> StoredModel:
    from fireside.cli.progress import Bar
    from fireside.runtime.store.pull import pull

    with Bar() as bar:
        return pull(wanted, bar)
