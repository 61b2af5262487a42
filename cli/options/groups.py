"""The options that several commands share, each group declared once.

A group is a function from options to the value that they describe. A command takes a group by
annotating a parameter with its alias, under `@expand_groups`:

    @commands.command()
    @expand_groups
    def serve(load: Load, template: Template) -> None: ...

Groups have no default, so after a parameter that has one they follow a `*`.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer
from msgspec import Struct

from fireside.cli.inputs.files import read_text, require_utf8
from fireside.cli.models.names import ensure_model
from fireside.runtime.core import keys
from fireside.runtime.core.config import absolute_path
from fireside.runtime.core.errors import InvalidRequest
from fireside.runtime.core.settings import LoadOptions, Sampling, validate

Result = TypeVar("Result")

# Headings of `--help`.
INPUT = "Input"
OUTPUT = "Output"


class Group(Struct, frozen=True):
    """Marks a parameter whose value `build` makes from its own parameters, the options."""

    build: Callable[..., object]


def expand_groups(function: Callable[..., Result]) -> Callable[..., Result]:
    """Show typer each group's options in place of the parameter that receives the group's value."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, tuple[Callable[..., object], list[str]]] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        group = getattr(parameter.annotation, "__metadata__", [None])[0]
        if isinstance(group, Group):
            build = expand_groups(group.build)
            options = inspect.signature(build).parameters
            groups[name] = build, list(options)
            parameters += options.values()
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @wraps(function)
    def run(**values: Any) -> Result:
        built = {
            name: build(**{option: values.pop(option) for option in options})
            for name, (build, options) in groups.items()
        }
        return function(**values, **built)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def option(panel: str, usage: str, help: str, **kwargs: Any) -> Any:
    """Declare an option under a heading of `--help`. `usage` is like "-n --max-tokens N"."""
    flags = [word for word in usage.split() if word.startswith("-")]
    value = next((word for word in usage.split() if not word.startswith("-")), None)
    return typer.Option(
        *flags, metavar=value, help=help, rich_help_panel=panel, show_default=False, **kwargs
    )


def existing_file(path: Path | str) -> str:
    """Check that a file exists, and return the absolute path by which the server opens it."""
    file = absolute_path(path, Path.cwd())
    if not Path(file).is_file():
        raise InvalidRequest(f"there is no file {path}", "check the path")
    return require_utf8(file, f"the path {file}")


SAMPLING = "Sampling (unless given: the preset's, else what the model recommends)"


def _sampling(
    temperature: Annotated[
        float | None, option(SAMPLING, "-t --temperature T", "From 0 (always the likeliest) to 2.")
    ] = None,
    top_p: Annotated[
        float | None, option(SAMPLING, "--top-p P", "Keep the likeliest tokens that add up to P.")
    ] = None,
    top_k: Annotated[
        int | None, option(SAMPLING, "--top-k K", "Keep the K likeliest tokens; 0 keeps all.")
    ] = None,
    min_p: Annotated[
        float | None, option(SAMPLING, "--min-p P", "Drop tokens under P times the likeliest.")
    ] = None,
    repeat_penalty: Annotated[
        float | None, option(SAMPLING, "--repeat-penalty X", "Above 1 discourages repetition.")
    ] = None,
    dry_multiplier: Annotated[
        float | None,
        option(SAMPLING, "--dry-multiplier X", "Above 0 discourages repeated phrases; try 0.8."),
    ] = None,
    seed: Annotated[int | None, option(SAMPLING, "--seed N", "Make the reply repeatable.")] = None,
) -> Sampling:
    sampling = Sampling(
        temperature, top_p, top_k, min_p, repeat_penalty, seed=seed, dry_multiplier=dry_multiplier
    )
    return validate(sampling)


LOADING = "Loading (unless given: what is loaded, else what fits)"


def _load(
    ctx: Annotated[int | None, option(LOADING, "--ctx N", "The context, in tokens.")] = None,
    gpu_layers: Annotated[
        int | None, option(LOADING, "--gpu-layers N", "How many layers go on the GPU.")
    ] = None,
    device: Annotated[
        str | None, option(LOADING, "--device NAMES", "cpu, or GPUs such as CUDA0,CUDA1.")
    ] = None,
    threads: Annotated[int | None, option(LOADING, "--threads N", "CPU threads.")] = None,
    parallel: Annotated[
        int | None, option(LOADING, "--parallel N", "How many requests run at once.")
    ] = None,
    kv_type: Annotated[
        Literal["f16", "q8_0"] | None,
        option(LOADING, "--kv-type f16|q8_0", "q8_0 holds nearly twice the context."),
    ] = None,
    ram_cache: Annotated[
        float | None, option(LOADING, "--ram-cache GB", "Memory for cached prompts.")
    ] = None,
    disk_cache_size: Annotated[
        float | None, option(LOADING, "--disk-cache GB", "Disk space for cached prompts.")
    ] = None,
    mmproj: Annotated[
        Path | None, option(LOADING, "--mmproj FILE", "The image projector of a local model.")
    ] = None,
    lora: Annotated[
        list[str] | None,
        option(LOADING, "--lora NAME=FILE", "Load an adapter, used as MODEL+NAME. Repeatable."),
    ] = None,
    draft: Annotated[
        str | None, option(LOADING, "--draft MODEL", "A small model that guesses ahead.")
    ] = None,
    workers: Annotated[
        str | None, option(LOADING, "--workers HOST:PORT,...", "Machines to spread layers over.")
    ] = None,
) -> LoadOptions:
    options = LoadOptions(
        ctx=ctx,
        gpu_layers=gpu_layers,
        device=device,
        threads=threads,
        parallel=parallel,
        kv_type=kv_type,
        ram_cache=ram_cache,
        disk_cache=disk_cache_size,
        mmproj=existing_file(mmproj) if mmproj else None,
        lora=_parse_adapters(lora) if lora else None,
        draft=ensure_model(draft) if draft else None,
        workers=tuple(split_list(workers)) if workers else None,
        # Sent with the load call, since the background server has an earlier command's variables.
        worker_key=keys.from_environment(keys.WORKER_VARIABLE),
    )
    return validate(options)


def _parse_adapters(pairs: list[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for pair in pairs:
        name, _, path = pair.partition("=")
        if not name or not path or "+" in name or name in adapters:
            raise InvalidRequest(
                f"--lora {pair} needs a name of its own, with no `+` in it",
                "write --lora NAME=FILE, then ask for the model MODEL+NAME",
            )
        adapters[require_utf8(name, "--lora")] = existing_file(path)
    return adapters


def split_list(text: str) -> list[str]:
    """Split "a, b, c" into its items."""
    return [item.strip() for item in text.split(",") if item.strip()]


def _template(
    template: Annotated[
        Path | None, option(LOADING, "--template FILE", "A Jinja chat template to use instead.")
    ] = None,
) -> str | None:
    if template is None:
        return None
    if not (source := read_text(template)).strip():
        raise InvalidRequest(
            f"{template} is empty", "start from: fireside show MODEL --print-template"
        )
    return source


AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Encoding = Annotated[
    str | None, option(INPUT, "--encoding NAME", "That of the input, such as windows-1250.")
]
NoDiskCache = Annotated[
    bool, option(LOADING, "--no-disk-cache", "Keep these prompts out of the disk cache.")
]
SamplingFlags = Annotated[Sampling, Group(_sampling)]
Load = Annotated[LoadOptions, Group(_load)]
# The template's source.
Template = Annotated[str | None, Group(_template)]
