"""The options of `serve`, which `service install` takes too, and how a generated key is shown."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec import structs

from fireside.cli.models.names import complete_model
from fireside.cli.options.groups import Group, option, split_list
from fireside.runtime.core import config, keys
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.settings import LoadOptions, Serving, merged

if TYPE_CHECKING:
    from fireside.runtime.server.http.guards import Access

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
            ACCESS,
            "--api-key KEY",
            "Require it (or FIRESIDE_API_KEY). Beyond loopback, one is made.",
        ),
    ] = None,
    no_api_key: Annotated[
        bool,
        option(ACCESS, "--no-api-key", "Let in anyone who can reach it, even beyond loopback."),
    ] = False,
    allow_origin: Annotated[
        list[str] | None,
        option(ACCESS, "--allow-origin URL", "A web page that may call it. Repeatable; takes *."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        option(ACCESS, "--allow-host NAME", "A name it may be reached by. Repeatable; takes *."),
    ] = None,
) -> Serving:
    origins, hosts = (",".join(value) if value else None for value in (allow_origin, allow_host))
    key = keys.from_environment(keys.API_VARIABLE) if api_key is None else api_key
    serving = Serving(
        host, port, key, origins, hosts, catch_all or None, keep_alive, no_api_key or None
    )
    _check_key(serving, keys.API_VARIABLE if api_key is None else "--api-key", "--no-api-key")
    return serving


ServingFlags = Annotated[Serving, Group(_serving)]
ServedName = Annotated[
    str | None,
    typer.Argument(
        metavar="[MODEL]",
        help="Loaded at once, and answers requests that name no model.",
        autocompletion=complete_model,
    ),
]
PrintKey = Annotated[
    bool, typer.Option("--print-key", help="Print the key that callers need, and exit.")
]


def resolve_serving(
    model: str | None, flags: Serving, load: LoadOptions, template: str | None
) -> Serving:
    """Merge the flags with config.toml, and check that options that need a model have one."""
    serving = merge_with_config(flags)
    needs_model = {
        "--catch-all": serving.catch_all,
        "--template": template,
        "--mmproj": load.mmproj,
        "--lora": load.lora,
        "--draft": load.draft,
    }
    for flag, value in needs_model.items():
        if value and not (model or config.default_model()):
            hint = f"run `fireside serve MODEL {flag} ...`, or set `model` in config.toml"
            raise InvalidRequest(f"{flag} needs a model", hint)
    return serving


def merge_with_config(flags: Serving) -> Serving:
    file = config.read().serving
    if flags.api_key or flags.no_api_key:
        file = structs.replace(file, api_key=None, no_api_key=None)
    _check_key(file, "`api_key` in config.toml", "`no_api_key`")
    return merged(flags, file)


def build_access(serving: Serving) -> "Access":
    """Build the access rules. A server that is exposed beyond loopback gets the home's key."""
    from fireside.runtime.server.http.guards import Access

    access = Access(
        "127.0.0.1" if serving.host is None else serving.host.strip("[]"),
        8080 if serving.port is None else serving.port,
        serving.api_key,
        _patterns(serving.allow_origin),
        _patterns(serving.allow_host),
    )
    if access.key is None and access.is_exposed() and not serving.no_api_key:
        return structs.replace(access, key=keys.get_or_create("api"))
    return access


def key_for_stderr(key: str, command: str) -> str:
    """Return the key if stderr is a terminal, and else how to get it: a log must not hold it."""
    return key if sys.stderr.isatty() else f"`fireside {command} --print-key` shows it"


def _patterns(value: tuple[str, ...] | str | None) -> tuple[str, ...]:
    return tuple(split_list(value if isinstance(value, str) else ",".join(value or ())))


def _check_key(layer: Serving, key_name: str, no_key_name: str) -> None:
    if layer.api_key is None:
        return
    if not layer.api_key.strip():
        raise InvalidRequest(f"{key_name} is empty", "give a key, or leave the option out")
    if layer.no_api_key:
        raise InvalidRequest(f"{key_name} and {no_key_name} are both set", "keep one of them")
