"""`fireside pull`: download a model, or bring it up to date."""

from typing import Annotated

import typer

from fireside.cli.engine import ensure_engine
from fireside.cli.options.names import complete_model, pull_with_progress
from fireside.cli.options.remote import look, print_quants
from fireside.cli.terminal.output import each_alone, note
from fireside.cli.terminal.reporters import PullReporter
from fireside.runtime.core import config
from fireside.runtime.core.errors import FiresideError, InvalidRequest, NotFound
from fireside.runtime.core.model_name import ModelName
from fireside.runtime.core.text import printable
from fireside.runtime.store import added, catalogue, library, reference
from fireside.runtime.store.reference import Reference

commands = typer.Typer()


@commands.command()
def pull(
    model: Annotated[
        str | None, typer.Argument(help="A model's name.", autocompletion=complete_model)
    ] = None,
    every: Annotated[
        bool, typer.Option("--all", help="Update every model that fireside has pulled.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the quants and what would be fetched, and stop.")
    ] = False,
) -> None:
    """Download a model from the Hugging Face hub, or bring it up to date.

    MODEL is a short name, OWNER/REPO, OWNER/REPO:QUANT, OWNER/REPO/FILE.gguf or a hub URL.

    Examples:
      fireside pull smollm2
      fireside pull unsloth/Qwen3.5-9B-MTP-GGUF:Q6_K
      fireside pull gemma4 --dry-run
    """
    if every == (model is not None):
        raise InvalidRequest("pull needs either a model or --all", "`fireside search` lists models")

    def pull_one(wanted: Reference) -> None:
        if dry_run:
            _rehearse(wanted, with_quants=not every)
        else:
            pull_with_progress(wanted, ensure_engine)

    if model is not None:
        pull_one(_wanted(model))
    elif stored := library.updates():
        each_alone(list(stored), lambda name: pull_one(stored[name]), "updated")
    else:
        note("fireside has pulled no model yet")


def _wanted(model: str) -> Reference:
    name = ModelName.parse(config.preset(model).model).model
    if own := added.read(name):
        raise InvalidRequest(f"{name} names your file {own.path}", "there is nothing to pull")
    if wanted := library.pull_reference(name):
        return wanted
    nearest = library.nearest(model, list(catalogue.repos()))
    hint = f"{reference.FORMS}; `fireside search` lists the short names"
    raise NotFound(
        f"{model!r} is not a short name", f"did you mean {nearest}? {hint}" if nearest else hint
    )


def _rehearse(wanted: Reference, with_quants: bool) -> None:
    from fireside.runtime.store.hub.pull import rehearse

    remote = look(wanted, with_fit=with_quants)
    if with_quants:
        print_quants(remote.quants)
    if isinstance(remote.outcome, FiresideError):
        raise remote.outcome
    for line in rehearse(remote.outcome, PullReporter()):
        print(printable(line), flush=True)
