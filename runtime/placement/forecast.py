"""Where a model would run, before its download: the real fit, given estimates for its trials."""

from typing import Literal

from msgspec import structs

from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.ipc.plan import USUAL_CTX, Plan
from fireside.runtime.placement.fit import Placement
from fireside.runtime.placement.machine import Machine
from fireside.runtime.placement.sizes import Cost, SlotCost, Weights
from fireside.runtime.placement.weights import layered
from fireside.runtime.store import quants
from fireside.runtime.store.catalogue import Footprint
from fireside.runtime.store.header import Header

Fit = Literal["gpu", "partly", "cpu", "no"]
WORDS: dict[Fit, str] = {"gpu": "on the GPU", "partly": "partly", "cpu": "on the CPU", "no": "no"}
# The arrays that `footprint_of` reads, after the architecture's name.
WINDOW_LAYERS = "attention.sliding_window_pattern"

MB, KB = 10**6, 10**3
# The work space of a context, which the fit measures. These are usual figures.
DEVICE_WORK, HOST_WORK = 200 * MB, 60 * MB


def forecast(model: Footprint, machine: Machine) -> Fit:
    """A draft head and a projector never move weights, so they play no part."""

    def cost(pool: int, parallel: int, _undo: int, _head: bool) -> Cost:
        cache = pool * model.token * KB + parallel * model.slot * MB
        return Cost(int(cache), DEVICE_WORK, HOST_WORK)

    block, experts = (int(size * MB / model.blocks) for size in (model.weights, model.experts))
    embeddings = int(model.embeddings * MB)
    output = int(model.output * MB) or embeddings
    weights = Weights(
        layers=[block] * model.blocks + [output],
        experts=[experts] * model.blocks + [0],
        embeddings=embeddings + int(model.tables * MB),
        tied=0 if model.output else embeddings,
        packed=machine.packs,
    )
    # More slots come only from what is to spare.
    options, slot = LoadOptions(parallel=1), SlotCost(int(model.slot * MB))
    placement = Placement(
        weights, USUAL_CTX, cost, machine.gpus, machine.ram, options, 1, slot=slot
    )
    return fit_of(placement.narrowed().decide())


def fit_of(plan: Plan | None) -> Fit:
    if plan is None:
        return "no"
    if not plan.devices:
        return "cpu"
    return "partly" if plan.shares[-1].layers or plan.cpu_experts else "gpu"


def footprint_of(header: Header) -> Footprint | None:
    """None for a header whose count of layers cannot be true."""
    if not 0 < header.layers <= len(header.tensors):
        return None
    weights = layered(header)
    *blocks, output = weights.layers
    token, slot = _cache(header)
    embeddings = weights.tied or weights.embeddings
    return Footprint(
        blocks=max(1, sum(size > 0 for size in blocks)),
        weights=sum(blocks) / MB,
        experts=sum(weights.experts) / MB,
        embeddings=embeddings / MB,
        output=0 if weights.tied else output / MB,
        tables=(weights.embeddings - embeddings) / MB,
        token=token / KB,
        slot=slot / MB,
    )


def scaled(model: Footprint, factor: float) -> Footprint:
    """The same model in a quant whose file is `factor` times as large."""
    parts = ("weights", "experts", "embeddings", "output", "tables")
    return structs.replace(model, **{part: getattr(model, part) * factor for part in parts})


def guessed(size: float) -> Footprint:
    """A dense model of the usual proportions, where only the bytes of its file are known."""
    megabytes = size / MB
    return Footprint(32, 0.85 * megabytes, 0.06 * megabytes, 0.09 * megabytes, 1.5 * megabytes**0.5)


def _cache(header: Header) -> tuple[int, int]:
    """The bytes of 16-bit keys and values for each token, and those that one slot always takes."""

    def number(key: str) -> int:
        return max(0, header.number(f"{header.architecture}.{key}"))

    heads, window = number("attention.head_count") or 1, number("attention.sliding_window")
    usual = (number("attention.head_count_kv") or heads) * (
        number("attention.key_length") or header.width // heads
    )
    # Where the file does not say which layers have the window, it is every other one or more.
    pattern = header.arrays.get(f"{header.architecture}.{WINDOW_LAYERS}") or [True, False]
    token = slot = 0
    for layer in range(header.layers - number("nextn_predict_layers")):
        keys = f"blk.{layer}.attn_k.weight"
        if f"blk.{layer}.ssm_conv1d.weight" in header.tensors:
            slot += 4 * number("ssm.inner_size") * number("ssm.state_size")
            continue
        if keys in header.tensors:
            block, length = quants.BLOCKS.get(header.types[keys], (1, 1))
            width = header.tensors[keys] // length * block // max(1, header.width)
        else:
            # Either the keys' matrix is fused with others, or another layer's cache is shared.
            width = 0 if number("attention.shared_kv_layers") else usual
        if window and pattern[layer % len(pattern)]:
            slot += 4 * width * window
        else:
            token += 4 * width
    return token, slot
