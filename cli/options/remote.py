"""A model that is still on the hub: its quants, and how each would fit this machine."""

from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from fireside.cli.terminal.output import note, table
from fireside.runtime.core.errors import EngineError, FiresideError
from fireside.runtime.core.units import size
from fireside.runtime.placement import forecast
from fireside.runtime.placement.machine import this_machine
from fireside.runtime.store.header import Header
from fireside.runtime.store.reference import Reference

if TYPE_CHECKING:
    from fireside.runtime.store.hub.order import Order


class QuantRow(Struct):
    name: str
    quant: str
    size: int
    chosen: bool
    fit: forecast.Fit


class Remote(NamedTuple):
    quants: list[QuantRow]
    outcome: "Order | FiresideError"
    # That of the quant that a pull would take, if it was asked for and can be read.
    header: Header | None


def look(wanted: Reference, with_fit: bool = True) -> Remote:
    from fireside.runtime.install.probe import gpu_memory
    from fireside.runtime.store.details import TOKEN_TYPES, TOKENS
    from fireside.runtime.store.hub.origin import open_repository
    from fireside.runtime.store.hub.preview import preview

    found = preview(open_repository(wanted, note), wanted, gpu_memory)
    if not with_fit:
        return Remote([], found.outcome, None)
    header = None
    if not isinstance(found.outcome, FiresideError):
        with suppress(EngineError):
            header = found.outcome.header([TOKENS, TOKEN_TYPES, forecast.WINDOW_LAYERS])
    machine, known = this_machine(), header and forecast.footprint_of(header)
    chosen = next((offer.size for offer in found.offers if offer.chosen), 0)

    def fit(length: int) -> forecast.Fit:
        model = forecast.scaled(known, length / chosen) if known else forecast.guessed(length)
        return forecast.forecast(model, machine)

    rows = [QuantRow(o.name, o.quant, o.size, o.chosen, fit(o.size)) for o in found.offers]
    return Remote(rows, found.outcome, header)


def print_quants(quants: list[QuantRow]) -> None:
    lines = [["QUANT", "SIZE", "FITS", "NAME", ""]]
    for row in quants:
        mark = "<- a pull takes this" if row.chosen else ""
        lines.append([row.quant or "-", size(row.size), forecast.WORDS[row.fit], row.name, mark])
    print(*table(lines), sep="\n", flush=True)
