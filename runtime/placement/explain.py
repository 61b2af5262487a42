"""Word the notices and the error that tell the user about a model's placement."""

import dataclasses

from msgspec import structs

from fireside.runtime.core import gpu_driver
from fireside.runtime.core.errors import FiresideError, OutOfMemory
from fireside.runtime.core.settings import LoadOptions
from fireside.runtime.core.units import plural, size
from fireside.runtime.ipc.plan import Plan
from fireside.runtime.placement.fit import LAST_RESORT_CTX_STEPS, PlacementProblem
from fireside.runtime.placement.sizes import Device
from fireside.templates.events import Notice


def explain_plan(plan: Plan, problem: PlacementProblem) -> list[Notice]:
    """Say where the layers went, unless all are on the CPU as expected, and what was given up."""
    ideal, notices = problem.ideal, []
    if plan.devices:
        parts = [
            f"{plural(share.layers, 'layer')} on {share.device} ({size(share.memory)})"
            for share in plan.shares
            if share.layers
        ]
        notices.append(Notice(f"{', '.join(parts)}; context of {plan.ctx:,} tokens"))
    if problem.lacks_ctx_or_slots(plan):
        limits = f"a context of {plan.ctx:,} tokens and {plural(plan.num_slots, 'request')} at once"
        notices.append(Notice(f"free memory allows {limits}; --ctx and --parallel override"))
    if ideal.use_draft_head and not plan.use_draft_head:
        notices.append(Notice("the draft head is not loaded, to leave its memory to the model"))
    on_cpu = []
    if plan.cpu_expert_layers:
        on_cpu.append(f"the experts of {plural(plan.cpu_expert_layers, 'layer')}")
    if plan.gpu_layers < ideal.gpu_layers:
        on_cpu.append(f"{ideal.gpu_layers - plan.gpu_layers} of {ideal.gpu_layers} layers")
    if on_cpu:
        text = f"{' and '.join(on_cpu)} run on the CPU, which is slower: {_free_memory(problem)}"
        if plan.expert_cache_bytes:
            text += f", and {size(plan.expert_cache_bytes)} of the GPU keeps those last used"
        notices.append(Notice(f"{text}. A smaller quant or --ctx may fit whole", warning=True))
    if plan.paged:
        text = (
            f"the model needs {size(problem.ram_bytes(plan))} of RAM and "
            f"{size(problem.ram.free_bytes)} is free, so weights will be read from disk as it "
            "runs, which can be very slow. Close other programs, or choose a smaller quant"
        )
        notices.append(Notice(text, warning=True))
    if plan.ctx > problem.trained_ctx:
        text = f"the model was trained on {problem.trained_ctx:,} tokens; expect worse past that"
        notices.append(Notice(text, warning=True))
    return notices


def explain_unused_head(error: FiresideError) -> Notice:
    """Warn that a draft head failed to load. That is no error unless the user named the head."""
    return Notice(f"the draft head is not used: {error}", warning=True)


def explain_unused_workers(plan: Plan, devices: list[Device]) -> list[Notice]:
    workers = [device.name for device in devices if device.kind == "worker"]
    unused = ", ".join(name for name in workers if name not in plan.devices)
    if not unused:
        return []
    text = f"no layers went to {unused}: the model takes as few machines as hold it, for speed"
    return [Notice(f"{text}. To spread it over workers even so, name them in --device too")]


def explain_slower_gpus(gpus: list[Device]) -> list[Notice]:
    return [
        Notice(
            f"{gpu.description} is not used, since no timing shows that it beats the CPU; "
            f"--device {gpu.name} overrides"
        )
        for gpu in gpus
    ]


def explain_full_gpu(available: list[Device], selected: list[Device]) -> list[Notice]:
    """Say so if `select_devices` has put a small model on the CPU because the GPU is full."""
    gpus = [device.name for device in available if device.kind != "worker"]
    if not gpus or selected:
        return []
    return [Notice(f"{gpus[0]} is short of memory, so this small model runs on the CPU")]


def explain_missing_gpu(options: LoadOptions) -> list[Notice]:
    """Warn that llama.cpp sees no GPU, if the machine has one or the user expects one."""
    if options.device or options.gpu_layers == 0:
        return []
    backend = gpu_driver.gpu_backend()
    if backend != "cpu":
        text = f"the engine cannot use this machine's GPU. Run: fireside setup --backend {backend}"
    elif options.gpu_layers and not options.workers:
        text = (
            "--gpu-layers needs a GPU, and no driver was found. Install one and run: fireside setup"
        )
    else:
        return []
    return [Notice(f"running on the CPU: {text}", warning=True)]


def out_of_memory_error(problem: PlacementProblem) -> OutOfMemory:
    """Say what the model needs and what is free, and name an option with which it would load."""
    options = problem.options

    def solve_with(**changes: int | None) -> Plan | None:
        return dataclasses.replace(problem, options=structs.replace(options, **changes)).solve()

    if options.ctx and (plan := solve_with(ctx=None)):
        hint = f"pass a smaller --ctx: {plan.ctx:,} fits"
    elif options.gpu_layers or options.parallel:
        hint = "leave out --gpu-layers and --parallel, close other programs, or use a smaller quant"
    else:
        hint = "close other programs, choose a smaller quant or model, or add --workers"
        # Try all layers first: a GPU may hold a mixture of experts once the experts are paged.
        for layers in dict.fromkeys([problem.ideal.gpu_layers, 0]):
            if solve_with(gpu_layers=layers):
                hint += f"; --gpu-layers {layers} runs it from disk, very slowly"
                break
    ctx = options.ctx or min(problem.ideal.ctx, LAST_RESORT_CTX_STEPS[-1])
    return OutOfMemory(
        f"the model needs {size(problem.min_bytes(ctx))} of memory with a context of {ctx:,} "
        f"tokens, but {_free_memory(problem)}",
        hint,
    )


def _free_memory(problem: PlacementProblem) -> str:
    parts = [f"{size(device.usable_bytes)} on {device.name}" for device in problem.devices]
    parts.append(f"{size(problem.ram.free_bytes)} in RAM")
    return f"there is room for {', '.join(parts)}"
