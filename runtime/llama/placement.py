"""The decision of where a model goes and how large its context is: arithmetic, with no engine."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from msgspec import Struct, structs

from fireside.runtime.llama.plan import Plan
from fireside.runtime.settings import LoadOptions
from fireside.runtime.status import Share

CONTEXTS = (32768, 24576, 16384, 12288, 8192)
# Tried only when the model would otherwise not load at all.
LAST_CONTEXTS = (4096, 2048)
CPU_SLOTS, GPU_SLOTS = 16, 32
CHEAP_SLOTS = 200 * 10**6
# How many whole contexts the pool may hold. More would only take memory from the next model.
POOL_FACTORS = (8, 4, 2)
# How full a device is, in millionths of its room.
FULL = 10**6

Kind = Literal["discrete", "integrated", "worker"]
PREFERENCE: list[Kind] = ["discrete", "integrated", "worker"]


class Device(Struct, frozen=True):
    name: str
    description: str
    # An integrated GPU draws on the same memory as the CPU.
    kind: Kind
    # The bytes that a model may take.
    room: int
    total: int = 0


class Ram(NamedTuple):
    free: int
    total: int

    @property
    def spare(self) -> int:
        """What may go to a longer context or more slots, leaving a quarter of all memory free."""
        return self.free - self.total // 4


class Weights(NamedTuple):
    """Bytes of weights. The output layer is the last of `layers`, which include `experts`."""

    layers: list[int]
    experts: list[int]
    # The embeddings stay on the CPU. An output layer that is tied to them shares these bytes there.
    embeddings: int
    tied: int = 0


class Cost(NamedTuple):
    """Bytes for a context: its cache over all layers, and work space on a device and the CPU."""

    cache: int
    device: int
    host: int


class Shape(NamedTuple):
    ctx: int
    pool: int
    parallel: int
    gpu_layers: int
    cpu_experts: int = 0


@dataclass
class Placement:
    weights: Weights
    trained_ctx: int
    # From the pool's size and the number of slots. Each new pair makes a trial context.
    cost: Callable[[int, int], Cost]
    devices: list[Device]
    ram: Ram
    options: LoadOptions
    threads: int
    # Bytes for a projector, adapters and a draft model, which are never sent to a worker.
    reserved: int = 0
    # An embedding model keeps nothing between requests, so a larger pool is of no use to it.
    embeds: bool = False

    def __post_init__(self) -> None:
        self.devices = sorted(self.devices, key=lambda d: (PREFERENCE.index(d.kind), -d.room))
        options, layers = self.options, len(self.weights.layers)
        ctx = options.ctx or min(self.trained_ctx, CONTEXTS[0])
        has_gpu = any(device.kind != "worker" for device in self.devices)
        slots = options.parallel or (GPU_SLOTS if has_gpu else CPU_SLOTS)
        asked = layers if options.gpu_layers is None else options.gpu_layers
        # What the model gets when memory is no object.
        self.ideal = Shape(ctx, ctx, slots, min(asked, layers) if self.devices else 0)
        halves = [slots >> shift for shift in range(slots.bit_length())]
        self._slots = [slots] if options.parallel else halves

    def narrowed(self) -> "Placement":
        """Without the devices that would only slow the model, unless the user named them."""
        if self.options.device:
            return self
        # Beside a discrete GPU, an integrated one has the CPU's memory and is often slower.
        local = [device for device in self.devices if device.kind == "discrete"]
        local = local or [device for device in self.devices if device.kind == "integrated"]
        workers = [device for device in self.devices if device.kind == "worker"]
        alone = replace(self, devices=local)
        # With no GPU here, --gpu-layers can only mean the workers.
        if workers and (local or not self.options.gpu_layers):
            plan = alone.decide()
            if plan and not plan.paged and plan.ctx >= min(self.ideal.ctx, CONTEXTS[-1]):
                return alone
        return replace(self, devices=[*local, *workers])

    def decide(self) -> Plan | None:
        """Give up slots first, then context down to 8k, then experts, then layers."""
        if plan := self._plan(self.ideal, self.ram.spare):
            return self._enlarged(plan)
        least = self.ideal._replace(parallel=self._slots[-1])
        shorter = [] if self.options.ctx else [ctx for ctx in CONTEXTS if ctx < least.ctx]
        contexts = [least.ctx, *shorter]
        for ctx in contexts:
            shape = least._replace(ctx=ctx, pool=ctx)
            if self._plan(shape, self.ram.spare):
                return self._with_most_slots(shape, self.ram.spare)
        last = [] if self.options.ctx else [ctx for ctx in LAST_CONTEXTS if ctx < contexts[-1]]
        for ctx in [contexts[-1], *last]:
            for shape in self._retreats(least._replace(ctx=ctx, pool=ctx)):
                if plan := self._plan(shape, self.ram.free):
                    # The last quarter of memory buys only slots that cost next to nothing.
                    limit = max(self.ram.spare, self.in_ram(plan.shares) + CHEAP_SLOTS)
                    return self._with_most_slots(shape, min(limit, self.ram.free))
        return self._paged(least._replace(ctx=contexts[-1], pool=contexts[-1]))

    def is_ideal(self, plan: Plan) -> bool:
        shape = Shape(plan.ctx, plan.ctx, plan.parallel, plan.gpu_layers, plan.cpu_experts)
        return shape == self.ideal and not plan.paged

    def need(self, ctx: int, parallel: int = 1) -> int:
        """The bytes that the model takes in all, were it on the CPU."""
        shape = Shape(ctx, ctx, parallel, 0)
        return self._host_share(shape, self.cost(ctx, parallel), []).memory

    def in_ram(self, shares: tuple[Share, ...]) -> int:
        names = ["CPU", *(device.name for device in self.devices if device.kind == "integrated")]
        return sum(share.memory for share in shares if share.device in names)

    def _paged(self, least: Shape) -> Plan | None:
        """A plan whose weights outgrow free memory, and so are read from disk again and again."""
        cost = self.cost(least.pool, least.parallel)
        insists = self.options.gpu_layers is not None
        for shape in self._retreats(least):
            plan = self._plan(shape, math.inf if insists else self.ram.total)
            # Only weights on the CPU can be paged: not an integrated GPU's, nor the cache.
            if plan and not self.in_ram(plan.shares[:-1]):
                cache = cost.cache * plan.shares[-1].layers // len(self.weights.layers)
                if cache + cost.host <= self.ram.free // 2:
                    return structs.replace(plan, paged=True)
        return None

    def _retreats(self, shape: Shape) -> Iterator[Shape]:
        """Ever more of the weights on the CPU."""
        yield shape
        if any(self.weights.experts) and shape.gpu_layers:
            for count in range(1, len(self.weights.layers)):
                shape = shape._replace(cpu_experts=count)
                yield shape
        if self.options.gpu_layers is None:
            for count in reversed(range(shape.gpu_layers)):
                yield shape._replace(gpu_layers=count)

    def _with_most_slots(self, shape: Shape, ram: int) -> Plan | None:
        plans = (self._plan(shape._replace(parallel=slots), ram) for slots in self._slots)
        return next(filter(None, plans), None)

    def _enlarged(self, plan: Plan) -> Plan:
        """Give the pool the memory that is left on the GPUs already chosen."""
        kinds = {device.kind for device in self.devices if device.name in plan.devices}
        whole = plan.gpu_layers == len(self.weights.layers)
        if kinds == {"discrete"} and whole and not self.embeds:
            for factor in (factor for factor in POOL_FACTORS if factor <= plan.parallel):
                larger = self._plan(self.ideal._replace(pool=plan.ctx * factor), self.ram.spare)
                if larger and larger.devices == plan.devices:
                    return larger
        return plan

    def _plan(self, shape: Shape, ram: float) -> Plan | None:
        """`shape` on as few devices as hold it and in `ram` bytes of memory, if that can be."""
        cost = self.cost(shape.pool, shape.parallel)
        shares = self._device_shares(shape, cost) if shape.gpu_layers else []
        if shares is None:
            return None
        host = self._host_share(shape, cost, shares)
        # With every layer elsewhere, a shorter context would win back next to no memory here.
        elsewhere = not host.layers and not self.in_ram(tuple(shares))
        if self.in_ram((*shares, host)) > (max(ram, self.ram.free) if elsewhere else ram):
            return None
        return Plan(
            ctx=shape.ctx,
            pool=shape.pool,
            parallel=shape.parallel,
            threads=self.threads,
            kv_type=self.options.kv_type or "f16",
            devices=tuple(share.device for share in shares),
            split=tuple(float(share.layers) for share in shares),
            gpu_layers=shape.gpu_layers,
            cpu_experts=shape.cpu_experts if shares else 0,
            shares=(*shares, host),
        )

    def _device_shares(self, shape: Shape, cost: Cost) -> list[Share] | None:
        sizes = [
            size - (self.weights.experts[layer] if layer < shape.cpu_experts else 0)
            for layer, size in enumerate(self._layer_sizes(cost))
        ][-shape.gpu_layers :]
        if self.devices[0].kind == "discrete":
            # A long prompt borrows the GPU for the CPU's experts, which are copied in by the layer.
            borrowed = max(self.weights.experts[: shape.cpu_experts], default=0)
            cost = cost._replace(device=cost.device + borrowed)
        # Devices that the user named are all used.
        fewest = len(self.devices) if self.options.device else 1
        teams = (self.devices[:count] for count in range(fewest, len(self.devices) + 1))
        team = next((team for team in teams if self._fill(team, sizes, cost, FULL)), None)
        if team is None:
            return None
        # The lowest level that holds every layer spreads them by free memory.
        level = bisect_left(range(FULL), True, key=lambda n: bool(self._fill(team, sizes, cost, n)))
        return self._fill(team, sizes, cost, level)

    def _fill(self, team: list[Device], sizes: list[int], cost: Cost, level: int) -> list[Share]:
        """Fill each device to `level`, from the last layer back; [] if any layer is left over.

        The best device so gets the output layer, whose logits are the most costly to send.
        """
        shares: list[Share] = []
        left = list(sizes)
        for device in team:
            fixed = cost.device + (self.reserved if device is self._local_gpu() else 0)
            limit = (device.room - fixed) * level // FULL
            layers, used = 0, 0
            while left and used + left[-1] <= limit:
                layers, used = layers + 1, used + left.pop()
            if layers:
                shares.insert(0, Share(device.name, layers, fixed + used))
        return [] if left else shares

    def _host_share(self, shape: Shape, cost: Cost, others: list[Share]) -> Share:
        weights = self.weights
        layers = len(weights.layers) - shape.gpu_layers
        memory = weights.embeddings + cost.host + sum(self._layer_sizes(cost)[:layers])
        memory += sum(weights.experts[layers : shape.cpu_experts])
        # With no GPU to try, the one figure for work space covers the inputs too.
        if layers or not self._local_gpu():
            memory += cost.device
        # The output layer is on the last device, and Metal reads it from the CPU's own mapping.
        if not others or self.in_ram((others[-1],)):
            memory -= weights.tied
        gpu = self._local_gpu()
        if not any(gpu and share.device == gpu.name for share in others):
            memory += self.reserved
        return Share("CPU", layers, memory)

    def _layer_sizes(self, cost: Cost) -> list[int]:
        """Each layer with its part of the cache. A device's margin covers uneven parts."""
        *blocks, output = self.weights.layers
        return [*(size + cost.cache // len(blocks) for size in blocks), output]

    def _local_gpu(self) -> Device | None:
        return next((device for device in self.devices if device.kind != "worker"), None)
