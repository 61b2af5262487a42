"""The commands that run and look after the server: serve, ps and stop."""

from pathlib import Path
from typing import Annotated

import typer
from msgspec import to_builtins

from fireside.cli import client
from fireside.cli.models import complete_model, complete_stored, ensure
from fireside.cli.options import AsJson, DiskCache, Load, Template, grouped, option, split_list
from fireside.cli.output import note, print_json, table
from fireside.runtime import config, units
from fireside.runtime.errors import InvalidRequest
from fireside.runtime.status import ModelStatus

commands = typer.Typer()

ACCESS = "Who can reach it"


@commands.command()
@grouped
def serve(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help="Loaded at once, and answers requests that name no model.",
            autocompletion=complete_model,
        ),
    ] = None,
    catch_all: Annotated[
        bool, typer.Option("--catch-all", help="Let MODEL answer for unknown model names.")
    ] = False,
    host: Annotated[
        str, option(ACCESS, "--host ADDRESS", "Where to listen; 127.0.0.1 unless given.")
    ] = "127.0.0.1",
    port: Annotated[
        int, option(ACCESS, "--port N", "8080 unless given; 0 picks one.", min=0, max=65535)
    ] = 8080,
    api_key: Annotated[
        str | None,
        option(
            ACCESS, "--api-key KEY", "Require it (or FIRESIDE_API_KEY).", envvar="FIRESIDE_API_KEY"
        ),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        option(ACCESS, "--allow-origin URL", "A web page that may call it. Repeatable; takes *."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        option(ACCESS, "--allow-host NAME", "A name it may be reached by. Repeatable; takes *."),
    ] = None,
    *,
    load: Load,
    template: Template,
    disk_cache: DiskCache,
) -> None:
    """Serve the OpenAI, Anthropic and Ollama APIs. Any stored model loads on demand.

    Examples:
      fireside serve smollm2
      fireside serve qwen3.5:4b --port 11434 --ctx 16384
      fireside serve --host 0.0.0.0 --api-key "$KEY"
    """
    import asyncio

    from fireside.runtime.server import run
    from fireside.runtime.server.guards import Access
    from fireside.runtime.server.service import Options

    model = model or config.default_model()
    needs_model = {
        "--catch-all": catch_all,
        "--template": template,
        "--mmproj": load.mmproj,
        "--lora": load.lora,
        "--draft": load.draft,
    }
    for flag, given in needs_model.items():
        if given and not model:
            raise InvalidRequest(f"{flag} needs a model", f"run `fireside serve MODEL {flag} ...`")
    if api_key is not None and not api_key.strip():
        raise InvalidRequest("--api-key is empty", "give a key, or leave the option out")
    origins, hosts = (split_list(",".join(given or [])) for given in (allow_origin, allow_host))
    access = Access(host.strip("[]"), port, api_key, tuple(origins), tuple(hosts))
    options = Options(ensure(model) if model else None, load, template, catch_all, disk_cache)
    asyncio.run(run.serve(options, access))


@commands.command()
def ps(as_json: AsJson = False) -> None:
    """Show the loaded models, and where their layers are."""
    models = client.ps()
    if as_json:
        print_json([_facts(model) for model in models])
        return
    if not models:
        note("no model is loaded")
        return
    rows = [["NAME", "DEVICE", "MEMORY", "CONTEXT", "REQUESTS"]]
    rows += [row for model in models for row in _rows(model)]
    print(*table(rows), sep="\n")


@commands.command()
def stop(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="Only this one.", autocompletion=complete_stored),
    ] = None,
) -> None:
    """Unload a model, or all of them and end the background server."""
    if model and Path(model).is_file():
        model = ensure(model)
    unloaded = client.stop(model)
    note(f"unloaded {', '.join(unloaded)}" if unloaded else "no model was loaded")


def _facts(model: ModelStatus) -> dict[str, object]:
    facts: dict[str, object] = to_builtins(model)
    del facts["type"]
    return facts | {"memory": model.memory}


def _rows(model: ModelStatus) -> list[list[str]]:
    activity = model.activity
    requests = f"{activity.running} running, {activity.queued} queued"
    if not activity.running + activity.queued:
        requests = f"idle for {model.idle_seconds:.0f} s"
    rows = [[model.name, model.device, units.size(model.memory), f"{model.ctx:,}", requests]]
    if len(model.shares) > 1:
        rows += [
            [f"  {share.layers} layers", share.device, units.size(share.memory), "", ""]
            for share in model.shares
        ]
    return rows
