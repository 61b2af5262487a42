"""Inspects a model on the hub: its quants, and how each would run on this machine."""

from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Struct

from fireside.cli.models import forecasts
from fireside.cli.terminal.output import note, table
from fireside.runtime.core.errors import EngineError, FiresideError
from fireside.runtime.core.units import size
from fireside.runtime.placement import forecast
from fireside.runtime.placement.machine import this_machine
from fireside.runtime.store.header import Header
from fireside.runtime.store.reference import Reference

if TYPE_CHECKING:
    from fireside.runtime.store.hub.plan import PullPlan


class QuantRow(Struct):
    name: str
    quant: str
    size: int
    chosen: bool
    fit: forecast.Fit
    tokens_per_s: float | None
    min_tokens_per_s: float | None


def inspect_remote(
    ref: Reference, with_fit: bool = True
) -> "tuple[list[QuantRow], PullPlan | FiresideError, Header | None]":
    """Return the quants, what a pull would do, and the header that it would fetch, if sound."""
    from fireside.runtime.install.probe import gpu_memory
    from fireside.runtime.store.details import TOKEN_TYPES, TOKENS
    from fireside.runtime.store.hub.origin import open_repository
    from fireside.runtime.store.hub.preview import preview

    found = preview(open_repository(ref, note), ref, gpu_memory)
    if not with_fit:
        return [], found.outcome, None
    header = None
    if not isinstance(found.outcome, FiresideError):
        with suppress(EngineError):
            header = found.outcome.header([TOKENS, TOKEN_TYPES, forecast.WINDOW_PATTERN_KEY])
    machine, footprint = this_machine(), header and forecast.footprint_of(header)
    chosen_bytes = next((option.size for option in found.options if option.chosen), 0)

    def predict(num_bytes: int) -> forecast.Forecast:
        if footprint:
            estimate = forecast.scale_footprint(footprint, num_bytes / chosen_bytes)
        else:
            estimate = forecast.guess_footprint(num_bytes)
        return forecast.forecast(estimate, machine)

    rows = [QuantRow(o.name, o.quant, o.size, o.chosen, *predict(o.size)) for o in found.options]
    return rows, found.outcome, header


def print_quants(quants: list[QuantRow]) -> None:
    lines = [["QUANT", "SIZE", *forecasts.HEADINGS, "NAME", ""]]
    for row in quants:
        mark = "<- a pull takes this" if row.chosen else ""
        estimates = forecasts.cells(row.fit, row.tokens_per_s, row.min_tokens_per_s)
        lines.append([row.quant or "-", size(row.size), *estimates, row.name, mark])
    print(*table(lines), sep="\n", flush=True)
    forecasts.note_speed_caveats()
