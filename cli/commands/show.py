"""`fireside show`: what a model is and what it can do, whether it is stored or on the hub."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec import to_builtins

from fireside.cli.models import forecasts
from fireside.cli.models.names import complete_model, locate
from fireside.cli.options.groups import AsJson
from fireside.cli.terminal.output import note, print_json, table, to_json, warn
from fireside.runtime.core import config
from fireside.runtime.core.errors import FiresideError, NotFound
from fireside.runtime.core.text import printable
from fireside.runtime.core.units import size
from fireside.runtime.placement import forecast
from fireside.runtime.placement.machine import this_machine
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

    For one that is not stored, it asks the hub, and lists the quants and how each would run here.
    """
    from fireside.runtime.store.details import TOKEN_TYPES, TOKENS, details

    preset = config.preset(model)
    extra = {"preset": preset.settings()} if model in config.preset_names() else {}
    if extra and not (as_json or print_template):
        rows = [[key, to_json(value)] for key, value in preset.settings().items()]
        print(*table([["preset", model], *rows]), "", sep="\n")
    found = locate(preset.model)
    if isinstance(found, Reference):
        _show_remote(found, as_json, print_template, extra)
    elif print_template:
        _print_template(found.name, read_header(found.path))
    else:
        header = read_header(found.path, [TOKENS, TOKEN_TYPES, forecast.WINDOW_PATTERN_KEY])
        info = details(found, header)
        _print_details(info, header, {"stored": True, **extra} if as_json else None)
        if not as_json:
            forecasts.note_speed_caveats()


def _show_remote(
    ref: Reference, as_json: bool, print_template: bool, extra: Mapping[str, object]
) -> None:
    from fireside.cli.models.remote import inspect_remote, print_quants
    from fireside.runtime.store.details import planned_details

    try:
        quants, outcome, header = inspect_remote(ref)
    except FiresideError as error:
        error.cause = f"{ref} is not stored, and {error.cause}"
        raise
    json_fields = {"stored": False, "quants": quants, **extra}
    if isinstance(outcome, FiresideError) or not header:
        if isinstance(outcome, FiresideError):
            problem = outcome
        else:
            problem = FiresideError(f"the file of {ref} is not a valid GGUF", "pull another")
        if print_template or isinstance(problem, NotFound):
            raise problem
        warn(f"{problem.message}; {problem.hint}")
        if as_json:
            print_json({"name": str(ref)} | json_fields)
        else:
            print_quants(quants)
    elif print_template:
        _print_template(str(ref), header)
    else:
        info = planned_details(outcome.manifest, header)
        _print_details(info, header, json_fields if as_json else None)
        if not as_json:
            print()
            print_quants(quants)
        for text in outcome.notes:
            note(text)


def _print_template(name: str, header: Header) -> None:
    if header.template is None:
        raise NotFound(f"{name} has no chat template", "chat uses ChatML, or --template")
    print(printable(header.template) if sys.stdout.isatty() else header.template, end="")


def _print_details(info: "Details", header: Header, json_fields: dict[str, object] | None) -> None:
    if info.template_error:
        warn(info.template_error)
    footprint = forecast.footprint_of(header)
    _, speed, min_speed = forecast.forecast(footprint, this_machine()) if footprint else [None] * 3
    if json_fields:
        speeds = {"tokens_per_s": speed, "min_tokens_per_s": min_speed}
        print_json(to_builtins(info) | speeds | json_fields)
        return
    embeddings = "yes" if info.embeddings else "no"
    if info.reranks:
        embeddings = "no: a reranker"
    speed_text = forecasts.speed_text(speed, min_speed)
    lines = [
        ["name", info.name],
        # The file's author chose this text, and a line break in it could fake another row.
        ["architecture", " ".join(info.architecture[:100].split())],
        ["parameters", f"{info.parameters:,}"],
        ["size", size(info.size)],
        ["quant", info.quant or "-"],
        ["context", f"{info.context:,}"],
        ["speed", f"{speed_text} tok/s, estimated for this machine" if speed_text else "-"],
        ["thinks", "yes" if info.thinks else "no"],
        ["tools", info.tools or "no"],
        ["images", "yes" if info.vision else "no"],
        ["embeddings", embeddings],
        ["draft head", info.head_path or ("in its file" if info.draft_head else "no")],
        ["source", info.source],
        ["path", info.path],
    ]
    print(*table(lines), sep="\n")
