"""`fireside search`: the short names, and the hub's GGUF repositories."""

from typing import Annotated, Literal

import typer
from msgspec import Struct

from fireside.cli.models import forecasts
from fireside.cli.options.groups import AsJson
from fireside.cli.terminal.output import note, print_json, warn
from fireside.runtime.core.errors import FiresideError, InvalidRequest
from fireside.runtime.core.units import size
from fireside.runtime.placement.forecast import Fit, forecast, guess_footprint
from fireside.runtime.placement.machine import Machine, this_machine
from fireside.runtime.store import catalogue
from fireside.runtime.store.reference import MAX_NAME_LENGTH

# A repository's size is estimated from its parameter count, as if quantized to Q4_K_M.
BYTES_PER_WEIGHT = 0.61

commands = typer.Typer()


class SearchRow(Struct):
    """One result. A field is None if the hub's search does not give it."""

    name: str
    source: Literal["catalogue", "hub"]
    repo: str
    about: str
    size: int | None
    fit: Fit | None = None
    # As in `Forecast`.
    tokens_per_s: float | None = None
    min_tokens_per_s: float | None = None
    thinks: bool | None = None
    tools: bool | None = None
    vision: bool | None = None
    caveat: str | None = None
    downloads: int | None = None


@commands.command()
def search(
    words: Annotated[
        list[str] | None, typer.Argument(help="Words of a name or a purpose.", metavar="[WORDS]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the short names and how each would run here. WORDS filter them, and search the hub too.

    Examples:
      fireside search
      fireside search coder
    """
    terms = " ".join(words or []).split()
    if sum(map(len, terms)) > MAX_NAME_LENGTH:
        raise InvalidRequest(
            f"a search has at most {MAX_NAME_LENGTH} characters", "use fewer words"
        )
    machine = this_machine()
    short_names = [_catalogue_row(name, machine) for name in catalogue.search(terms)]
    if short_names and not as_json:
        _print_short_names(short_names)
    hub_rows: list[SearchRow] = []
    try:
        hub_rows = _search_hub(terms, machine) if terms else []
    except FiresideError as error:
        warn(f"only short names are listed, since the hub cannot be searched: {error.message}")
    if as_json:
        print_json([*short_names, *hub_rows])
        return
    if hub_rows:
        if short_names:
            print()
        lines = [["ON THE HUB", "SIZE", *forecasts.HEADINGS, "DOWNLOADS", "FOR"]]
        for row in hub_rows:
            lines.append([row.name, *_estimates(row), f"{row.downloads:,}", row.about])
        forecasts.print_wrapped(lines)
    if short_names or hub_rows:
        note("these are estimates for the usual quant; `fireside show NAME` lists all")
        forecasts.note_speed_caveats()
    else:
        note("nothing matches; `fireside search` alone lists every short name")


def _catalogue_row(name: str, machine: Machine) -> SearchRow:
    entry = catalogue.entries()[name]
    return SearchRow(
        name,
        "catalogue",
        entry.repo,
        entry.about,
        size=round(entry.gigabytes * 1e9),
        **forecast(entry.footprint, machine)._asdict(),
        thinks="thinks" in entry.can,
        tools="tools" in entry.can,
        vision="images" in entry.can,
        caveat=entry.caveat or None,
    )


def _search_hub(words: list[str], machine: Machine) -> list[SearchRow]:
    from fireside.runtime.store.hub import search

    rows = []
    for hit in search.search(words):
        row = SearchRow(hit.repo, "hub", hit.repo, hit.task, None, downloads=hit.downloads)
        if hit.parameters:
            row.size = round(hit.parameters * BYTES_PER_WEIGHT)
            active = hit.active_parameters / hit.parameters if hit.active_parameters else None
            predicted = forecast(guess_footprint(row.size, active), machine)
            row.fit, row.tokens_per_s, row.min_tokens_per_s = predicted
        rows.append(row)
    return rows


def _print_short_names(rows: list[SearchRow]) -> None:
    lines = [["NAME", "SIZE", *forecasts.HEADINGS, "CAN", "FOR"]]
    caveats = list(dict.fromkeys(row.caveat for row in rows if row.caveat))
    marks = {caveat: f"[{number}]" for number, caveat in enumerate(caveats, 1)}
    for row in rows:
        can = {"think": row.thinks, "tools": row.tools, "see": row.vision}
        abilities = " ".join(word for word, has in can.items() if has) or "-"
        about = f"{row.about} {marks.get(row.caveat or '', '')}"
        lines.append([row.name, *_estimates(row), abilities, about])
    forecasts.print_wrapped(lines)
    for caveat, mark in marks.items():
        print(mark, caveat, flush=True)


def _estimates(row: SearchRow) -> list[str]:
    cells = forecasts.cells(row.fit, row.tokens_per_s, row.min_tokens_per_s)
    return [size(row.size) if row.size else "?", *cells]
