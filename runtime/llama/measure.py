"""Measure a model and the devices, fit the one to the other, and say what was chosen."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from fireside.runtime.core import hardware
from fireside.runtime.core.errors import FiresideError, InvalidRequest, NoRoom
from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.core.status import Share
from fireside.runtime.ipc.plan import USUAL_CTX, Plan
from fireside.runtime.llama import devices, kernels, rpc
from fireside.runtime.llama.trials import Trials, weights_of
from fireside.runtime.placement.explain import (
    crowded_out,
    explain,
    no_room,
    unused_gpu,
    unused_head,
    unused_workers,
)
from fireside.runtime.placement.fit import Placement
from fireside.runtime.placement.layout import in_ram
from fireside.runtime.placement.sizes import Device, Ram
from fireside.runtime.store.header import read_header
from fireside.runtime.workers.protocol import Offer
from fireside.templates.events import Notice


class Extras(NamedTuple):
    """What is loaded with a model."""

    # Bytes for adapters and a draft model.
    reserved: int = 0
    # The file that holds its draft head, which may be its own.
    head: Path | None = None


NO_EXTRAS = Extras()


def fit(
    path: Path,
    options: LoadOptions,
    extras: Extras = NO_EXTRAS,
    *,
    least_ctx: int = 0,
    others: tuple[Share, ...] = (),
    idle: tuple[Share, ...] = (),
) -> tuple[Plan, list[Notice]]:
    """Raises NoRoom if the model does not fit, or gives up what the `idle` memory would hold.

    The keywords are as in `Load`.
    """
    gpus = devices.gpus(others)
    offers = rpc.offers(options.workers or (), options.worker_key)
    remote = _remote_devices(offers)
    chosen = _chosen(options, [*gpus, *remote])
    ram = Ram(hardware.free_memory(in_ram(gpus, others)), hardware.total_memory())
    with measured(path, options, extras, chosen, ram) as (whole, notices):
        placement = whole.holding(least_ctx).narrowed()
        plan = placement.decide()
        if plan is None or whole.gains_by(idle, least_ctx):
            raise no_room(placement)
        notices += crowded_out(whole, placement) if gpus else unused_gpu(options)
        notices += explain(plan, placement)
    notices += unused_workers(plan, chosen)
    if (in_use := kernels.plug_in()).hint and plan.shares[-1].layers:
        notices.append(in_use.notice())
    return _connected(plan, remote, offers, options.worker_key), notices


def check_fit(path: Path, options: LoadOptions, extras: Extras, least_ctx: int) -> None:
    """Raise what `fit` would raise even if all memory were free."""
    try:
        remote = _remote_devices(rpc.offers(options.workers or (), options.worker_key))
    except NoRoom:
        # A worker is taken, perhaps by the very engine that is to be replaced.
        return
    chosen = _chosen(options, [*devices.gpus(), *remote])
    empty = [structs.replace(device, room=max(device.room, device.total)) for device in chosen]
    ram = Ram(hardware.total_memory(), hardware.total_memory())
    with measured(path, options, extras, empty, ram) as (whole, _):
        placement = whole.holding(least_ctx).narrowed()
        if placement.decide() is None:
            raise no_room(placement)


@contextlib.contextmanager
def measured(
    path: Path, options: LoadOptions, extras: Extras, chosen: list[Device], ram: Ram
) -> Iterator[tuple[Placement, list[Notice]]]:
    """The model's needs beside this memory, and a warning if its draft head is of no use."""
    header = read_header(path)
    # Work space depends on the kernels, so try the GPU. Workers are taken to need as much.
    gpu = tuple(device.name for device in chosen if device.kind != "worker")[:1]
    with contextlib.closing(Trials(path, header, options.kv_type or "f16", gpu)) as trials:
        warnings = []
        try:
            if extras.head:
                trials.add_head(extras.head)
        except FiresideError as error:
            if options.draft:
                raise
            warnings.append(unused_head(error))
        placement = Placement(
            weights=weights_of(header),
            trained_ctx=header.context or USUAL_CTX,
            cost=trials.cost,
            devices=chosen,
            ram=ram,
            options=options,
            threads=options.threads or hardware.cores(),
            reserved=extras.reserved,
            embeds=header.embeds,
            slot=trials.slot_cost(),
            head=bool(extras.head) and not warnings,
        )
        yield placement, warnings


def _remote_devices(offers: dict[str, Offer]) -> dict[Device, tuple[str, int]]:
    """Each worker's devices under the names that users see, with their worker and place in it."""
    found = {}
    for worker, offer in offers.items():
        for index, device in enumerate(offer.devices):
            name = worker if len(offer.devices) == 1 else f"{worker}/{device.name}"
            found[structs.replace(device, name=name, kind="worker")] = (worker, index)
    return found


def _connected(
    plan: Plan, remote: dict[Device, tuple[str, int]], offers: dict[str, Offer], key: str | None
) -> Plan:
    """Connect to the workers in `plan`, and call their devices as ggml does."""
    used = {device.name: place for device, place in remote.items() if device.name in plan.devices}
    workers = {worker for worker, _ in used.values()}
    native = {worker: devices.connect(worker, offers[worker], key) for worker in workers}
    names = {name: native[worker][index] for name, (worker, index) in used.items()}
    return structs.replace(plan, devices=tuple(names.get(name, name) for name in plan.devices))


def _chosen(options: LoadOptions, available: list[Device]) -> list[Device]:
    if options.gpu_layers == 0:
        return []
    if not options.device:
        return available
    names = [name.strip().lower() for name in options.device.split(",")]
    known = {device.name.lower(): device for device in available}
    if unknown := [name for name in names if name not in known and name != "cpu"]:
        choices = ", ".join(["cpu", *(device.name for device in available)])
        raise InvalidRequest(
            "there is no such device",
            f"the choices are {choices}. If a GPU is missing, run: fireside doctor",
            private=repr(unknown[0]),
        )
    return [device for name, device in known.items() if name in names]
