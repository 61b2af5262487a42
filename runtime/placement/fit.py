"""The decision of what a model gets of the memory that is free: arithmetic, with no engine."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from msgspec import structs

from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.core.status import Share, held
from fireside.runtime.ipc.plan import USUAL_CTX, Plan
from fireside.runtime.placement.layout import Layout, in_ram
from fireside.runtime.placement.sizes import Cost, Device, Kind, Ram, Shape, SlotCost, Weights

CONTEXTS = (USUAL_CTX, 24576, 16384, 12288, 8192)
# Tried only when the model would otherwise not load at all.
LAST_CONTEXTS = (4096, 2048)
# How many usual contexts the pool may hold. More would only take memory from the next model.
GROWTH = (8, 6, 4, 3, 2, 1.5)
# What a larger pool leaves free on a discrete GPU, for a projector or a small model.
ELBOW_ROOM = 2 * 10**9

SLOTS = (32, 24, 16, 12, 8, 6, 4, 3, 2, 1)
# A CPU gains little from more than eight streams, so it gets the others only if they are cheap.
CPU_SLOTS, CPU_COSTLY_SLOTS = 16, 8
# This many slots come before a longer context.
FEW_SLOTS = 4
# The slots after the first may take this share of the memory that they lie in, or CHEAP bytes.
SLOT_SHARE = 0.05
CHEAP = 200 * 10**6
# Each draft token costs a CPU more than a GPU, so drafts are shorter there.
CPU_UNDO, GPU_UNDO = 2, 3

# A model with fewer bytes than this runs well on a CPU.
SMALL_MODEL = 10**9
# The part of the experts that a GPU must have room for, if a cache of them is to pay. With less
# it mostly misses. With more, few experts are slow, and a cache would stop the GPU at every layer.
CACHED_EXPERTS = (1 / 8, 3 / 4)

PREFERENCE: list[Kind] = ["discrete", "integrated", "worker"]


@dataclass
class Placement:
    weights: Weights
    trained_ctx: int
    # From the pool, the slots, `undo` and whether there is a head. Each new set makes a trial.
    cost: Callable[[int, int, int, bool], Cost]
    devices: list[Device]
    ram: Ram
    options: LoadOptions
    threads: int
    # Bytes for adapters and a draft model.
    reserved: int = 0
    # An embedding model keeps nothing between requests, so a larger pool is of no use to it.
    embeds: bool = False
    slot: SlotCost = field(default_factory=SlotCost)
    # Whether there is a draft head to load. It is the one in `options.draft`, if that is set.
    head: bool = False

    def __post_init__(self) -> None:
        self.devices = sorted(self.devices, key=lambda d: (PREFERENCE.index(d.kind), -d.room))
        self._has_gpu = any(device.kind != "worker" for device in self.devices)
        options, layers = self.options, len(self.weights.layers)
        ctx = options.ctx or min(self.trained_ctx, USUAL_CTX)
        asked = layers if options.gpu_layers is None else options.gpu_layers
        gpu_layers = min(asked, layers) if self.devices else 0
        # What the model gets unless memory is short. What is to spare may then add to it.
        self.ideal = self._choices(Shape(ctx, ctx, 1, gpu_layers), few=self._has_gpu)[0]

    def holding(self, ctx: int) -> "Placement":
        """With a context of at least `ctx`, which one caller needs.

        Other callers share the model, so it keeps its usual context where that is larger, unless
        only the smaller one keeps the weights where they run fastest.
        """
        if not ctx:
            return self
        exact = replace(self, options=structs.replace(self.options, ctx=ctx))
        usual = self.narrowed().decide()
        if usual is None or usual.ctx < ctx:
            return exact
        small = exact.narrowed().decide() if ctx < self.ideal.ctx else None
        return exact if small and _homes(small) != _homes(usual) else self

    def narrowed(self) -> "Placement":
        """Without the devices that would only slow the model, unless the user named them."""
        if self.options.device:
            return self
        # Beside a discrete GPU, an integrated one has the CPU's memory and is often slower.
        local = [device for device in self.devices if device.kind == "discrete"]
        local = local or [device for device in self.devices if device.kind == "integrated"]
        workers = [device for device in self.devices if device.kind == "worker"]
        alone = replace(self, devices=local)
        if local and self.options.gpu_layers is None and self._is_small():
            # Where other models fill the GPU, this one need neither unload them nor squeeze in.
            on_cpu = replace(self, devices=[])
            if not alone._holds_ideal() and on_cpu._holds_ideal():
                return on_cpu
        # With no GPU here, --gpu-layers can only mean the workers.
        if workers and (local or not self.options.gpu_layers):
            plan = alone.decide()
            if plan and not plan.paged and plan.ctx >= min(self.ideal.ctx, CONTEXTS[-1]):
                return alone
        return replace(self, devices=[*local, *workers])

    def decide(self) -> Plan | None:
        """Give up slots first, then a draft head, then context, then experts, then layers."""
        ideal, spare = self.ideal, self.ram.spare
        if plan := self._plan(ideal, spare):
            return self._enlarged(plan)
        least = self._choices(ideal)[-1]
        shapes = [_sized(least, ctx) for ctx in [least.ctx, *self._below(least.ctx, CONTEXTS)]]
        for shape in shapes:
            if self._plan(shape, spare):
                return self._first(self._choices(shape), spare)
        last = [_sized(least, ctx) for ctx in self._below(shapes[-1].ctx, LAST_CONTEXTS)]
        for shape in self._retreats(shapes, last):
            if plan := self._plan(shape, self.ram.free):
                # The last quarter of memory buys only what costs next to nothing.
                limit = min(max(spare, self.in_ram(plan) + CHEAP), self.ram.free)
                return self._with_expert_cache(shape) or self._first(self._choices(shape), limit)
        return self._paged(shapes)

    def gains_by(self, idle: tuple[Share, ...], least_ctx: int = 0) -> bool:
        """Whether the model gives something up that it would keep if this memory were free too."""
        if not idle:
            return False
        now = (self.holding(least_ctx) if least_ctx > self.ideal.ctx else self).narrowed()
        plan = now.decide()
        if plan and now.is_ideal(plan):
            return False
        devices = [structs.replace(d, room=d.room + held(idle, d.name)) for d in self.devices]
        ram = self.ram._replace(free=self.ram.free + in_ram(self.devices, idle))
        freed = replace(now, devices=devices, ram=ram).narrowed().decide()
        return bool(freed and (not plan or now._rank(freed) > now._rank(plan)))

    def is_ideal(self, plan: Plan) -> bool:
        """Whether the plan lacks nothing that would be worth unloading another model for."""
        ideal = self.ideal
        whole = (plan.gpu_layers, plan.cpu_experts, plan.paged) == (ideal.gpu_layers, 0, False)
        return whole and plan.head == ideal.head and not self.is_cramped(plan)

    def is_cramped(self, plan: Plan) -> bool:
        return plan.ctx < self.ideal.ctx or plan.parallel < min(self.ideal.parallel, FEW_SLOTS)

    def need(self, ctx: int) -> int:
        """The fewest bytes that the model takes in all, were it on the CPU."""
        return self._layout(self._choices(Shape(ctx, ctx, 1, 0))[-1]).host_share([]).memory

    def in_ram(self, plan: Plan) -> int:
        return in_ram(self.devices, plan.shares)

    def _choices(self, shape: Shape, *, few: bool = False) -> list[Shape]:
        """`shape` with each set of slots, head and `undo` that it may have, the best first.

        A head that the user did not name never costs the second slot.
        """
        choices = []
        asked = bool(self.options.draft)
        if self.head or asked:
            undo = self._undo()
            slots = [n for n in self._slots(undo, few) if n > 1 or asked] or self._slots(undo, few)
            drafting = shape._replace(head=self.head, undo=undo)
            choices += [drafting._replace(parallel=count) for count in slots]
            lower = reversed(range(0 if asked else 1, undo))
            choices += [choices[-1]._replace(undo=less) for less in lower]
        if not asked:
            plain = shape._replace(head=False, undo=0)
            choices += [plain._replace(parallel=count) for count in self._slots(0, few)]
        return choices

    def _slots(self, undo: int, few: bool = False) -> list[int]:
        """The numbers of slots that may be had, the most first."""
        if self.options.parallel:
            return [self.options.parallel]
        each = self.slot.state + undo * self.slot.undo
        most = SLOTS[0] if self._has_gpu else CPU_SLOTS
        costly = FEW_SLOTS if few else most if self._has_gpu else CPU_COSTLY_SLOTS
        return [
            count
            for count in SLOTS
            if count <= most and (count - 1) * each <= (self._share() if count <= costly else CHEAP)
        ]

    def _undo(self) -> int:
        """As many as leave a few slots within their share of memory, and at least one."""
        if not self.slot.undo:
            return 0
        others = (self.options.parallel or FEW_SLOTS) - 1
        undo = GPU_UNDO if self._has_gpu else CPU_UNDO
        while undo > 1 and others * (self.slot.state + undo * self.slot.undo) > self._share():
            undo -= 1
        return undo

    def _share(self) -> float:
        best = next((device for device in self.devices[:1] if device.kind != "integrated"), None)
        return max(CHEAP, SLOT_SHARE * (max(best.room, best.total) if best else self.ram.total))

    def _below(self, ctx: int, contexts: tuple[int, ...]) -> list[int]:
        return [] if self.options.ctx else [shorter for shorter in contexts if shorter < ctx]

    def _retreats(self, shapes: list[Shape], last: list[Shape]) -> Iterator[Shape]:
        """Ever more weights on the CPU, with the contexts of `shapes` and then of `last`."""
        # Once some experts are slow, a few more matter less than the context and a few slots.
        with_experts = [layer for layer, size in enumerate(self.weights.experts) if size]
        counts = [layer + 1 for layer in with_experts] if self.ideal.gpu_layers else []
        usual = shapes[0]
        few = usual._replace(parallel=self._slots(usual.undo, few=True)[0])
        yield shapes[-1]
        for shape in [few, *shapes]:
            yield from (shape._replace(cpu_experts=count) for count in counts)
        for shape in [shapes[-1], *last]:
            for count in [0, *counts]:
                shape = shape._replace(cpu_experts=count)
                yield shape
            if self.options.gpu_layers is None:
                for count in reversed(range(shape.gpu_layers)):
                    yield shape._replace(gpu_layers=count)

    def _paged(self, shapes: list[Shape]) -> Plan | None:
        """A plan whose weights outgrow free memory, and so are read from disk again and again."""
        insists = self.options.gpu_layers is not None
        for shape in self._retreats(shapes, []):
            plan = self._plan(shape, math.inf if insists else self.ram.total)
            # Only weights on the CPU can be paged: not an integrated GPU's, nor the cache.
            if plan and not in_ram(self.devices, plan.shares[:-1]):
                cost = self._layout(shape).cost
                cache = cost.cache * plan.shares[-1].layers // len(self.weights.layers)
                if cache + cost.host <= self.ram.free // 2:
                    return structs.replace(plan, paged=True)
        return None

    def _with_expert_cache(self, shape: Shape) -> Plan | None:
        """All experts in RAM, and those last used on the GPU too, where that should be faster."""
        # Only CUDA has been reported to gain. An integrated GPU has nothing to copy them to.
        on_cuda = [(d.kind, d.name[:4]) for d in self.devices] == [("discrete", "CUDA")]
        layers, experts = len(self.weights.layers), sum(self.weights.experts)
        if not (on_cuda and shape.cpu_experts and shape.gpu_layers == layers):
            return None
        last = max(layer for layer, size in enumerate(self.weights.experts) if size)
        plan = self._plan(shape._replace(cpu_experts=last + 1), self.ram.spare)
        if not plan or self.in_ram(plan) > self.ram.spare:
            return None
        gpu, cpu = plan.shares
        cache = self.devices[0].room - gpu.memory
        if not CACHED_EXPERTS[0] <= cache / experts <= CACHED_EXPERTS[1]:
            return None
        gpu = structs.replace(gpu, memory=gpu.memory + cache)
        return structs.replace(plan, expert_cache=cache, shares=(gpu, cpu))

    def _enlarged(self, plan: Plan) -> Plan:
        """Spend spare memory on the GPUs already chosen: on context, then slots, then the pool.

        On a CPU the whole cache is resident from the start, and a longer prompt takes very long.
        """
        used = [device for device in self.devices if device.name in plan.devices]
        kinds = {device.kind for device in used}
        spare = self.ram.spare
        within = replace(self, devices=used) if used else self
        pools: list[int] = []
        if plan.gpu_layers == len(self.weights.layers) and not self.embeds:
            pools = [int(plan.ctx * factor) for factor in GROWTH]
        roomy, ram = within, spare
        if kinds == {"discrete"}:
            best = structs.replace(used[0], room=used[0].room - ELBOW_ROOM)
            roomy = replace(self, devices=[best, *used[1:]])
        elif kinds == {"integrated"}:
            # This is memory that the user's other programs would miss.
            total = self.ram.total
            ram = min(self.ram.free - total // 2, self.in_ram(plan) + total // 10)
        else:
            pools = []

        if not self.options.ctx:
            contexts = dict.fromkeys(min(pool, self.trained_ctx) for pool in pools)
            longer = [_sized(self.ideal, ctx) for ctx in contexts if ctx > plan.ctx]
            plan = roomy._first(longer, ram) or plan
        shape = _sized(self.ideal, plan.ctx)
        more = [shape._replace(parallel=n) for n in self._slots(shape.undo) if n > shape.parallel]
        plan = within._first(more, spare) or plan
        if kinds == {"discrete"}:
            shape = shape._replace(parallel=plan.parallel)
            usable = [pool for pool in pools if plan.ctx < pool <= plan.ctx * plan.parallel]
            plan = roomy._first([shape._replace(pool=pool) for pool in usable], ram) or plan
        return plan

    def _first(self, shapes: list[Shape], ram: float) -> Plan | None:
        """The first that fits. Those with a head and those without each go from large to small."""
        for head in (True, False):
            run = [shape for shape in shapes if shape.head == head]
            if not run:
                continue
            if plan := self._plan(run[0], ram):
                return plan
            # Each look makes a trial context.
            at = bisect_left(run, True, lo=1, key=lambda shape: bool(self._plan(shape, ram)))
            if at < len(run):
                return self._plan(run[at], ram)
        return None

    def _rank(self, plan: Plan) -> tuple[int, ...]:
        """What a plan keeps, the most important first, and without what comes from spare memory."""
        experts = self.weights.experts
        cached = plan.expert_cache // max(*experts, 1)
        ctx, slots = min(plan.ctx, self.ideal.ctx), min(plan.parallel, FEW_SLOTS)
        return not plan.paged, plan.gpu_layers, cached - plan.cpu_experts, ctx, plan.head, slots

    def _is_small(self) -> bool:
        return sum(self.weights.layers) + self.weights.embeddings - self.weights.tied < SMALL_MODEL

    def _holds_ideal(self) -> bool:
        plan = self.decide()
        return plan is not None and self.is_ideal(plan)

    def _layout(self, shape: Shape) -> Layout:
        cost = self.cost(shape.pool, shape.parallel, shape.undo, shape.head)
        return Layout(self.weights, shape, cost, self.devices, self.reserved)

    def _plan(self, shape: Shape, ram: float) -> Plan | None:
        """`shape` on as few devices as hold it and in `ram` bytes of memory, if that can be."""
        # Devices that the user named are all used.
        shares = self._layout(shape).shares(len(self.devices) if self.options.device else 1)
        if shares is None:
            return None
        others = shares[:-1]
        # With every layer elsewhere, a shorter context would win back next to no memory here.
        elsewhere = not shares[-1].layers and not in_ram(self.devices, others)
        if in_ram(self.devices, shares) > (max(ram, self.ram.free) if elsewhere else ram):
            return None
        return Plan(
            **shape._replace(cpu_experts=shape.cpu_experts if others else 0)._asdict(),
            threads=self.threads,
            kv_type=self.options.kv_type or "f16",
            devices=tuple(share.device for share in others),
            split=tuple(float(share.layers) for share in others),
            shares=shares,
        )


def _sized(shape: Shape, ctx: int) -> Shape:
    return shape._replace(ctx=ctx, pool=ctx)


def _homes(plan: Plan) -> tuple[object, ...]:
    """Where a plan keeps the weights. Once some experts are on the CPU, more matter little."""
    return plan.devices, plan.gpu_layers, plan.cpu_experts > 0, plan.paged
