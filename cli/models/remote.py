"""Inspects a model on the hub: its quants, and how each would fit this machine."""

from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Struct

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

    def fit(num_bytes: int) -> forecast.Fit:
        if footprint:
            estimate = forecast.scale_footprint(footprint, num_bytes / chosen_bytes)
        else:
            estimate = forecast.guess_footprint(num_bytes)
        return forecast.forecast(estimate, machine)

    rows = [QuantRow(o.name, o.quant, o.size, o.chosen, fit(o.size)) for o in found.options]
    return rows, found.outcome, header


def print_quants(quants: list[QuantRow]) -> None:
    lines = [["QUANT", "SIZE", "FITS", "NAME", ""]]
    for row in quants:
        mark = "<- a pull takes this" if row.chosen else ""
        lines.append(
            [row.quant or "-", size(row.size), forecast.FIT_LABELS[row.fit], row.name, mark]
        )
    print(*table(lines), sep="\n", flush=True)
