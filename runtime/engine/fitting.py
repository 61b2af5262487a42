"""Measure a model and the devices, and have `runtime/placement/` fit the one to the other."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from fireside.runtime.core import hardware
from fireside.runtime.core.errors import FiresideError, InvalidRequest, OutOfMemory
from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.core.status import DeviceShare
from fireside.runtime.ipc.plan import DEFAULT_CTX, Plan
from fireside.runtime.llama import devices, kernels
from fireside.runtime.llama.dry_run import DryRunModel, weights_of
from fireside.runtime.placement.explain import (
    explain_full_gpu,
    explain_missing_gpu,
    explain_plan,
    explain_unused_head,
    explain_unused_workers,
    out_of_memory_error,
)
from fireside.runtime.placement.fit import PlacementProblem
from fireside.runtime.placement.layout import bytes_in_ram
from fireside.runtime.placement.sizes import Device, Ram
from fireside.runtime.store.header import read_header
from fireside.runtime.workers import rpc_client
from fireside.runtime.workers.protocol import Offer
from fireside.templates.events import Notice


class Extras(NamedTuple):
    """What is loaded beside a model, and needs memory too."""

    # For adapters and a draft model.
    reserved_bytes: int = 0
    # The file that holds its draft head, which may be its own.
    head: Path | None = None


NO_EXTRAS = Extras()


class _RemoteDevice(NamedTuple):
    # Under the name that users see.
    device: Device
    worker: str
    # Its place among the worker's devices.
    position: int


def fit(
    path: Path,
    options: LoadOptions,
    extras: Extras = NO_EXTRAS,
    *,
    min_ctx: int = 0,
    others: tuple[DeviceShare, ...] = (),
    idle: tuple[DeviceShare, ...] = (),
) -> tuple[Plan, list[Notice]]:
    """Plan how to load a model, and explain the plan. The keywords are as in `Load`.

    Raises NoRoom if the model does not fit, or would fit better with the `idle` models unloaded.
    """
    gpus = devices.gpus(others)
    offers = rpc_client.fetch_offers(options.workers or (), options.worker_key)
    remote = _remote_devices(offers)
    allowed = _allowed_devices(options, [*gpus, *(each.device for each in remote)])
    ram = Ram(hardware.free_memory(bytes_in_ram(gpus, others)), hardware.total_memory())
    with measure_problem(path, options, extras, allowed, ram) as (problem, notices):
        selected = problem.with_min_ctx(min_ctx).select_devices()
        plan = selected.solve()
        if plan is None or problem.gains_from_unloading(idle, min_ctx):
            raise out_of_memory_error(selected)
        if gpus:
            notices += explain_full_gpu(problem.devices, selected.devices)
        else:
            notices += explain_missing_gpu(options)
        notices += explain_plan(plan, selected)
    notices += explain_unused_workers(plan, allowed)
    # A fault in our CPU kernels matters only if some layers run on the CPU.
    if (kernel_status := kernels.plug_in()).hint and plan.shares[-1].layers:
        notices.append(kernel_status.notice())
    return _connect_workers(plan, remote, offers, options.worker_key), notices


def check_fit(path: Path, options: LoadOptions, extras: Extras, min_ctx: int) -> None:
    """Raise what `fit` would raise even if all memory were free."""
    try:
        remote = _remote_devices(rpc_client.fetch_offers(options.workers or (), options.worker_key))
    except OutOfMemory:
        # A worker is busy, perhaps with the very engine that is to be replaced.
        return
    allowed = _allowed_devices(options, [*devices.gpus(), *(each.device for each in remote)])
    empty = [
        structs.replace(device, usable_bytes=max(device.usable_bytes, device.total_bytes))
        for device in allowed
    ]
    ram = Ram(hardware.total_memory(), hardware.total_memory())
    with measure_problem(path, options, extras, empty, ram) as (problem, _):
        selected = problem.with_min_ctx(min_ctx).select_devices()
        if selected.solve() is None:
            raise out_of_memory_error(selected)


@contextlib.contextmanager
def measure_problem(
    path: Path, options: LoadOptions, extras: Extras, allowed: list[Device], ram: Ram
) -> Iterator[tuple[PlacementProblem, list[Notice]]]:
    """Yield the problem of placing a model, and a warning if its draft head cannot be used."""
    header = read_header(path)
    # The compute buffer depends on the backend, so measure on the GPU. A worker is assumed to
    # need as much.
    gpu = tuple(device.name for device in allowed if device.kind != "worker")[:1]
    with contextlib.closing(DryRunModel(path, header, options.kv_type or "f16", gpu)) as dry_run:
        warnings = []
        try:
            if extras.head:
                dry_run.add_head(extras.head)
        except FiresideError as error:
            if options.draft:
                raise
            warnings.append(explain_unused_head(error))
        problem = PlacementProblem(
            weights=weights_of(header),
            trained_ctx=header.context_length or DEFAULT_CTX,
            context_cost=dry_run.context_cost,
            devices=allowed,
            ram=ram,
            options=options,
            threads=options.threads or hardware.num_cores(),
            reserved_bytes=extras.reserved_bytes,
            is_embedding_model=header.embeds,
            slot_cost=dry_run.slot_cost(),
            has_head=bool(extras.head) and not warnings,
        )
        yield problem, warnings


def _remote_devices(offers: dict[str, Offer]) -> list[_RemoteDevice]:
    remote = []
    for worker, offer in offers.items():
        for position, offered in enumerate(offer.devices):
            name = worker if len(offer.devices) == 1 else f"{worker}/{offered.name}"
            device = structs.replace(offered, name=name, kind="worker")
            remote.append(_RemoteDevice(device, worker, position))
    return remote


def _connect_workers(
    plan: Plan, remote: list[_RemoteDevice], offers: dict[str, Offer], key: str | None
) -> Plan:
    """Connect to the workers in `plan`, and return it with ggml's names for their devices."""
    used = [each for each in remote if each.device.name in plan.devices]
    workers = {each.worker for each in used}
    connected = {worker: devices.connect_worker(worker, offers[worker], key) for worker in workers}
    ggml_names = {each.device.name: connected[each.worker][each.position] for each in used}
    return structs.replace(plan, devices=tuple(ggml_names.get(name, name) for name in plan.devices))


def _allowed_devices(options: LoadOptions, available: list[Device]) -> list[Device]:
    """Apply --device and --gpu-layers 0."""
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
