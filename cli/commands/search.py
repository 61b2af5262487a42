"""`fireside search`: the short names, and the hub's GGUF repositories."""

from typing import Annotated, Literal

import typer
from msgspec import Struct

from fireside.cli.options.groups import AsJson
from fireside.cli.terminal.output import note, print_json, table, warn
from fireside.runtime.core.errors import FiresideError, InvalidRequest
from fireside.runtime.core.units import size
from fireside.runtime.placement.forecast import WORDS, Fit, forecast, guessed
from fireside.runtime.placement.machine import Machine, this_machine
from fireside.runtime.store import catalogue
from fireside.runtime.store.reference import MAX_LENGTH

# Q4_K_M, by which a repository's size is estimated.
BYTES_PER_WEIGHT = 0.61

commands = typer.Typer()


class SearchRow(Struct):
    """What is not known of a repository without looking into it is None."""

    name: str
    source: Literal["catalogue", "hub"]
    repo: str
    about: str
    size: int | None
    fit: Fit | None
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
    """List the short names and how each would fit here. WORDS filter them, and search the hub too.

    Examples:
      fireside search
      fireside search coder
    """
    asked = " ".join(words or []).split()
    if sum(map(len, asked)) > MAX_LENGTH:
        raise InvalidRequest(f"a search has at most {MAX_LENGTH} characters", "use fewer words")
    machine = this_machine()
    ours = [_short_name(name, machine) for name in catalogue.matching(asked)]
    if ours and not as_json:
        _print_short_names(ours)
    theirs: list[SearchRow] = []
    try:
        theirs = _on_the_hub(asked, machine) if asked else []
    except FiresideError as error:
        warn(f"only short names are listed, since the hub cannot be searched: {error.message}")
    if as_json:
        print_json([*ours, *theirs])
    elif not ours and not theirs:
        note("nothing matches; `fireside search` alone lists every short name")
    else:
        if theirs:
            print(*[""] * bool(ours), *_hub_table(theirs), sep="\n", flush=True)
        note("sizes and fits are estimates for the usual quant; `fireside show NAME` lists all")


def _short_name(name: str, machine: Machine) -> SearchRow:
    entry = catalogue.entries()[name]
    return SearchRow(
        name,
        "catalogue",
        entry.repo,
        entry.about,
        size=round(entry.gigabytes * 1e9),
        fit=forecast(entry.footprint, machine),
        thinks="thinks" in entry.can,
        tools="tools" in entry.can,
        vision="images" in entry.can,
        caveat=entry.caveat or None,
    )


def _on_the_hub(words: list[str], machine: Machine) -> list[SearchRow]:
    from fireside.runtime.store.hub import search

    rows = []
    for hit in search.search(words):
        length = round(hit.parameters * BYTES_PER_WEIGHT) if hit.parameters else None
        fit = forecast(guessed(length), machine) if length else None
        rows.append(
            SearchRow(hit.repo, "hub", hit.repo, hit.task, length, fit, downloads=hit.downloads)
        )
    return rows


def _print_short_names(rows: list[SearchRow]) -> None:
    lines = [["NAME", "SIZE", "FITS", "CAN", "FOR"]]
    caveats = list(dict.fromkeys(row.caveat for row in rows if row.caveat))
    marks = {caveat: f"[{number}]" for number, caveat in enumerate(caveats, 1)}
    for row in rows:
        can = {"think": row.thinks, "tools": row.tools, "see": row.vision}
        abilities = " ".join(word for word, has in can.items() if has) or "-"
        about = f"{row.about} {marks.get(row.caveat or '', '')}"
        lines.append([row.name, *_size_and_fit(row), abilities, about])
    notes = [f"{mark} {caveat}" for caveat, mark in marks.items()]
    print(*table(lines), *notes, sep="\n", flush=True)


def _hub_table(rows: list[SearchRow]) -> list[str]:
    lines = [["ON THE HUB", "SIZE", "FITS", "DOWNLOADS", "FOR"]]
    lines += [[row.name, *_size_and_fit(row), f"{row.downloads:,}", row.about] for row in rows]
    return table(lines)


def _size_and_fit(row: SearchRow) -> list[str]:
    return [size(row.size) if row.size else "?", WORDS[row.fit] if row.fit else "?"]
