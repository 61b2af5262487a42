"""The options of `fireside serve`, which `fireside service install` takes too."""

from typing import Annotated

import typer

from fireside.cli.options.groups import Group, option
from fireside.cli.options.names import complete_model
from fireside.runtime.core import config
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.settings import LoadOptions, Serving, merged

ACCESS = "Who can reach it"


def _serving(
    catch_all: Annotated[
        bool, typer.Option("--catch-all", help="Let MODEL answer for unknown model names.")
    ] = False,
    keep_alive: Annotated[
        float | None,
        typer.Option(
            "--keep-alive", metavar="SECONDS", help="Unload a model that is idle for this long."
        ),
    ] = None,
    host: Annotated[
        str | None, option(ACCESS, "--host ADDRESS", "Where to listen; 127.0.0.1 unless given.")
    ] = None,
    port: Annotated[
        int | None, option(ACCESS, "--port N", "8080 unless given; 0 picks one.", min=0, max=65535)
    ] = None,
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
) -> Serving:
    origins, hosts = (",".join(given) if given else None for given in (allow_origin, allow_host))
    return Serving(host, port, api_key, origins, hosts, catch_all or None, keep_alive)


ServingFlags = Annotated[Serving, Group(_serving)]
ServedName = Annotated[
    str | None,
    typer.Argument(
        metavar="[MODEL]",
        help="Loaded at once, and answers requests that name no model.",
        autocompletion=complete_model,
    ),
]


def settled(model: str | None, flags: Serving, load: LoadOptions, template: str | None) -> Serving:
    """The flags over config.toml, once they are seen to make sense with the rest."""
    serving = merged(flags, config.read().serving)
    needs_model = {
        "--catch-all": serving.catch_all,
        "--template": template,
        "--mmproj": load.mmproj,
        "--lora": load.lora,
        "--draft": load.draft,
    }
    for flag, given in needs_model.items():
        if given and not (model or config.default_model()):
            hint = f"run `fireside serve MODEL {flag} ...`, or set `model` in config.toml"
            raise InvalidRequest(f"{flag} needs a model", hint)
    if serving.api_key is not None and not serving.api_key.strip():
        name = "--api-key" if flags.api_key is not None else "`api_key` in config.toml"
        raise InvalidRequest(f"{name} is empty", "give a key, or leave the option out")
    return serving
