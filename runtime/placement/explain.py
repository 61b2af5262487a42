"""What to tell the user about a model's placement."""

import dataclasses

from msgspec import structs

from fireside.runtime.core import hardware
from fireside.runtime.core.errors import FiresideError, NoRoom
from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.core.units import size
from fireside.runtime.ipc.plan import Plan
from fireside.runtime.placement.fit import LAST_CONTEXTS, Placement
from fireside.runtime.placement.sizes import Device
from fireside.templates.events import Notice


def explain(plan: Plan, placement: Placement) -> list[Notice]:
    """Where the layers went, unless all are on the CPU as expected, and what was given up."""
    ideal, notices = placement.ideal, []
    if plan.devices:
        held = [share for share in plan.shares if share.layers]
        parts = [f"{_some(s.layers, 'layer')} on {s.device} ({size(s.memory)})" for s in held]
        notices.append(Notice(f"{', '.join(parts)}; context of {plan.ctx:,} tokens"))
    if placement.is_cramped(plan):
        limits = f"a context of {plan.ctx:,} tokens and {_some(plan.parallel, 'request')} at once"
        notices.append(Notice(f"free memory allows {limits}; --ctx and --parallel override"))
    if ideal.head and not plan.head:
        notices.append(Notice("the draft head is not loaded, to leave its memory to the model"))
    moved = [f"the experts of {_some(plan.cpu_experts, 'layer')}"] if plan.cpu_experts else []
    if plan.gpu_layers < ideal.gpu_layers:
        moved.append(f"{ideal.gpu_layers - plan.gpu_layers} of {ideal.gpu_layers} layers")
    if moved:
        text = f"{' and '.join(moved)} run on the CPU, which is slower: {_room(placement)}"
        if plan.expert_cache:
            text += f", and {size(plan.expert_cache)} of the GPU keeps those last used"
        notices.append(Notice(f"{text}. A smaller quant or --ctx may fit whole", warning=True))
    if plan.paged:
        text = (
            f"the model needs {size(placement.in_ram(plan))} of RAM and "
            f"{size(placement.ram.free)} is free, so weights will be read from disk as it runs, "
            "which can be very slow. Close other programs, or choose a smaller quant"
        )
        notices.append(Notice(text, warning=True))
    if plan.ctx > placement.trained_ctx:
        text = f"the model was trained on {placement.trained_ctx:,} tokens; expect worse past that"
        notices.append(Notice(text, warning=True))
    return notices


def unused_head(error: FiresideError) -> Notice:
    """The model runs well enough without a head that nobody asked for."""
    return Notice(f"the draft head is not used: {error}", warning=True)


def unused_workers(plan: Plan, devices: list[Device]) -> list[Notice]:
    workers = [device.name for device in devices if device.kind == "worker"]
    idle = ", ".join(name for name in workers if name not in plan.devices)
    if not idle:
        return []
    text = f"no layers went to {idle}: the model takes as few machines as hold it, for speed"
    return [Notice(f"{text}. To spread it over workers even so, name them in --device too")]


def crowded_out(offered: Placement, placement: Placement) -> list[Notice]:
    """For a small model that has left a full GPU alone."""
    gpus = [device.name for device in offered.devices if device.kind != "worker"]
    if not gpus or placement.devices:
        return []
    return [Notice(f"{gpus[0]} is short of memory, so this small model runs on the CPU")]


def unused_gpu(options: LoadOptions) -> list[Notice]:
    """For an engine that sees no GPU: a warning, if the machine has one or the user expects one."""
    if options.device or options.gpu_layers == 0:
        return []
    backend = hardware.gpu_backend()
    if backend != "cpu":
        text = f"the engine cannot use this machine's GPU. Run: fireside setup --backend {backend}"
    elif options.gpu_layers and not options.workers:
        text = (
            "--gpu-layers needs a GPU, and no driver was found. Install one and run: fireside setup"
        )
    else:
        return []
    return [Notice(f"running on the CPU: {text}", warning=True)]


def no_room(placement: Placement) -> NoRoom:
    options = placement.options
    least = min(placement.ideal.ctx, LAST_CONTEXTS[-1])
    ctx = options.ctx or least
    need = placement.need(ctx)
    unasked = dataclasses.replace(placement, options=structs.replace(options, ctx=None))
    if options.ctx and (plan := unasked.decide()):
        hint = f"pass a smaller --ctx: {plan.ctx:,} fits"
    elif options.gpu_layers or options.parallel:
        hint = "leave out --gpu-layers and --parallel, close other programs, or use a smaller quant"
    else:
        hint = "close other programs, choose a smaller quant or model, or add --workers"
        # A GPU may hold all of a mixture of experts but the experts.
        for layers in dict.fromkeys([placement.ideal.gpu_layers, 0]):
            insisting = structs.replace(options, gpu_layers=layers)
            if dataclasses.replace(placement, options=insisting).decide():
                hint += f"; --gpu-layers {layers} runs it from disk, very slowly"
                break
    return NoRoom(
        f"the model needs {size(need)} of memory with a context of {ctx:,} tokens, "
        f"but {_room(placement)}",
        hint,
    )


def _room(placement: Placement) -> str:
    rooms = [f"{size(device.room)} on {device.name}" for device in placement.devices]
    return f"there is room for {', '.join([*rooms, f'{size(placement.ram.free)} in RAM'])}"


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
