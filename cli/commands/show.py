"""`fireside show`: what a model is and what it can do, whether it is stored or on the hub."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec import to_builtins

from fireside.cli.options.groups import AsJson
from fireside.cli.options.names import complete_model, locate
from fireside.cli.terminal.output import note, print_json, table, to_json, warn
from fireside.runtime.core import config
from fireside.runtime.core.errors import FiresideError, NotFound
from fireside.runtime.core.text import printable
from fireside.runtime.core.units import size
from fireside.runtime.store.header import Header, read_header
from fireside.runtime.store.reference import Reference

if TYPE_CHECKING:
    from fireside.runtime.store.details import Details

commands = typer.Typer()


@commands.command()
def show(
    model: Annotated[str, typer.Argument(help="A model's name.", autocompletion=complete_model)],
    as_json: AsJson = False,
    print_template: Annotated[
        bool, typer.Option("--print-template", help="Print only its chat template.")
    ] = False,
) -> None:
    """Describe a model: its size, quant and context, and what it can do. Or a preset.

    For one that is not stored, it asks the hub, and lists the quants and how each would fit here.
    """
    from fireside.runtime.store.details import details

    preset = config.preset(model)
    extra = {"preset": preset.settings()} if model in config.preset_names() else {}
    if extra and not (as_json or print_template):
        _print_preset(model, extra["preset"])
    found = locate(preset.model)
    if isinstance(found, Reference):
        _show_remote(found, as_json, print_template, extra)
    elif print_template:
        _print_template(found.name, read_header(found.path))
    else:
        _print(details(found), {"stored": True, **extra} if as_json else None)


def _print_preset(name: str, settings: dict[str, object]) -> None:
    print(*table([["preset", name], *([k, to_json(v)] for k, v in settings.items())]), sep="\n")
    print()


def _show_remote(
    wanted: Reference, as_json: bool, print_template: bool, extra: Mapping[str, object]
) -> None:
    from fireside.cli.options.remote import look, print_quants
    from fireside.runtime.store.details import before_pull

    try:
        quants, order, header = look(wanted)
    except FiresideError as error:
        error.cause = f"{wanted} is not stored, and {error.cause}"
        raise
    more = {"stored": False, "quants": quants, **extra}
    if isinstance(order, FiresideError) or not header:
        problem = order if isinstance(order, FiresideError) else None
        problem = problem or FiresideError(f"the file of {wanted} is no sound GGUF", "pull another")
        if print_template or isinstance(problem, NotFound):
            raise problem
        warn(f"{problem.message}; {problem.hint}")
        if as_json:
            print_json({"name": str(wanted)} | more)
        else:
            print_quants(quants)
    elif print_template:
        _print_template(str(wanted), header)
    else:
        _print(before_pull(order.manifest, header), more if as_json else None)
        if not as_json:
            print()
            print_quants(quants)
        for text in order.notes:
            note(text)


def _print_template(name: str, header: Header) -> None:
    if header.template is None:
        raise NotFound(f"{name} has no chat template", "chat uses ChatML, or --template")
    print(printable(header.template) if sys.stdout.isatty() else header.template, end="")


def _print(facts: "Details", json_fields: dict[str, object] | None) -> None:
    if facts.template_error:
        warn(facts.template_error)
    if json_fields:
        print_json(to_builtins(facts) | json_fields)
        return
    embeddings = "yes" if facts.embeddings else "no"
    if facts.reranks:
        embeddings = "no: a reranker"
    lines = [
        ["name", facts.name],
        # A line break in it would pass for another row.
        ["architecture", " ".join(facts.architecture[:100].split())],
        ["parameters", f"{facts.parameters:,}"],
        ["size", size(facts.size)],
        ["quant", facts.quant or "-"],
        ["context", f"{facts.context:,}"],
        ["thinks", "yes" if facts.thinks else "no"],
        ["tools", facts.tools or "no"],
        ["images", "yes" if facts.vision else "no"],
        ["embeddings", embeddings],
        ["draft head", facts.head_path or ("in its file" if facts.draft_head else "no")],
        ["source", facts.source],
        ["path", facts.path],
    ]
    print(*table(lines), sep="\n")
