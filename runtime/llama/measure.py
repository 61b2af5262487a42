"""Measure a model and the devices, fit the one to the other, and say what was chosen."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import llama_cpp
from msgspec import structs

from fireside.runtime import machine
from fireside.runtime.errors import EngineError, InvalidRequest
from fireside.runtime.llama import devices, rpc
from fireside.runtime.llama.context import open_context
from fireside.runtime.llama.explain import explain, no_room, unused_gpu, unused_workers
from fireside.runtime.llama.library import captured_log
from fireside.runtime.llama.model import Model
from fireside.runtime.llama.placement import CONTEXTS, Cost, Device, Placement, Ram, Weights
from fireside.runtime.llama.plan import Plan
from fireside.runtime.settings import LoadOptions
from fireside.runtime.store.header import Header, read_header
from fireside.templates.events import Notice

# Even a trial keeps books on each cell, so the cost of a larger pool is scaled from this one.
LARGEST_TRIAL = 2**20
# llama.cpp leaves a table of per-layer embeddings larger than this on disk, and reads single rows.
LAZY_TABLE = 4 * 2**30


def fit(
    path: Path, options: LoadOptions, reserved: int = 0, *, compromise: bool = True
) -> tuple[Plan, list[Notice]]:
    """Raises NoRoom if the model does not fit or, without `compromise`, would give anything up.

    A caller that can make room by unloading idle models tries first without `compromise`.
    """
    header = read_header(path)
    gpus = devices.gpus()
    offers = rpc.offers(options.workers or ())
    remote = _remote_devices(offers)
    chosen = _chosen(options, [*gpus, *remote])
    with _trials(path, header, options, chosen) as cost:
        placement = Placement(
            weights=weights_of(header),
            trained_ctx=header.context or CONTEXTS[0],
            cost=cost,
            devices=chosen,
            ram=Ram(machine.free_memory(), machine.total_memory()),
            options=options,
            threads=options.threads or machine.cores(),
            reserved=reserved,
            embeds=header.embeds,
        ).narrowed()
        plan = placement.decide()
        if plan is None or not (compromise or placement.is_ideal(plan)):
            raise no_room(placement)
        notices = [*([] if gpus else unused_gpu(options)), *explain(plan, placement)]
    notices += unused_workers(plan, chosen)
    return _connected(plan, remote, offers), notices


def _remote_devices(offers: dict[str, rpc.Offer]) -> dict[Device, tuple[str, int]]:
    """Each worker's devices under the names that users see, with their worker and place in it."""
    found = {}
    for worker, offer in offers.items():
        for index, device in enumerate(offer.devices):
            name = worker if len(offer.devices) == 1 else f"{worker}/{device.name}"
            found[structs.replace(device, name=name, kind="worker")] = (worker, index)
    return found


def _connected(
    plan: Plan, remote: dict[Device, tuple[str, int]], offers: dict[str, rpc.Offer]
) -> Plan:
    """Connect to the workers in `plan`, and call their devices as ggml does."""
    used = {device.name: place for device, place in remote.items() if device.name in plan.devices}
    workers = {worker for worker, _ in used.values()}
    native = {worker: devices.connect(worker, offers[worker]) for worker in workers}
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
            f"there is no device {unknown[0]!r}; the choices are {choices}",
            "if a GPU is missing, run: fireside doctor",
        )
    return [device for name, device in known.items() if name in names]


def weights_of(header: Header) -> Weights:
    layers = [0] * (max(header.layers, 1) + 1)
    experts = list(layers)
    embeddings = 0
    for name, size in header.tensors.items():
        block = re.search(r"blk\.(\d+)\.", name)
        if block and int(block[1]) < header.layers:
            layers[int(block[1])] += size
            if re.search(r"\.ffn_(up|down|gate|gate_up)_(ch)?exps", name):
                experts[int(block[1])] += size
        elif name.startswith("output"):
            layers[-1] += size
        elif name != "per_layer_token_embd.weight" or size <= LAZY_TABLE:
            embeddings += size
    tied = 0 if "output.weight" in header.tensors else header.tensors.get("token_embd.weight", 0)
    layers[-1] += tied
    return Weights(layers, experts, embeddings, tied)


@contextlib.contextmanager
def _trials(
    path: Path, header: Header, options: LoadOptions, chosen: list[Device]
) -> Iterator[Callable[[int, int], Cost]]:
    """The cost of a context, as the library logs it for a model that allocates nothing."""
    # Work space depends on the kernels, so try the GPU. Workers are taken to need as much.
    gpu = tuple(device.name for device in chosen if device.kind != "worker")[:1]
    base = Plan(0, 0, 0, 1, options.kv_type or "f16", devices=gpu, gpu_layers=header.layers + 1)
    try:
        model = Model(path, base, trial=True)
    except EngineError as error:
        # Ollama names its files so.
        if not path.name.startswith("sha256-"):
            raise
        raise EngineError(
            error.message.replace(path.name, "this model of Ollama's"),
            "Ollama keeps many models in a form that only it can load. "
            "Get one from the hub: fireside pull OWNER/REPO, or a short name",
        ) from None

    @functools.cache
    def cost(pool: int, parallel: int) -> Cost:
        if pool > LARGEST_TRIAL:
            return Cost(*(part * pool // LARGEST_TRIAL for part in cost(LARGEST_TRIAL, parallel)))
        plan = structs.replace(base, ctx=pool, pool=pool, parallel=parallel)
        if header.embeds:
            # As in Embedder, a batch holds a whole input.
            plan = structs.replace(plan, batch=pool)
        with captured_log() as log:
            llama_cpp.llama_free(open_context(model, plan, embeddings=header.embeds))
        return logged_cost("".join(log))

    try:
        yield cost
    finally:
        model.close()


def logged_cost(log: str) -> Cost:
    def sizes(pattern: str) -> list[int]:
        return [int(float(mib) * 2**20) for mib in re.findall(pattern + r" = *([\d.]+) MiB", log)]

    # One line for each back end, the CPU's last.
    device, *host = sizes("compute buffer size") or [0]
    cache = sum(sizes(r"(?:: |, )size"))
    return Cost(cache, device, sum(host) + sum(sizes("output buffer size")))
