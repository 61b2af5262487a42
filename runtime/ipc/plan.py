"""Where a model's weights go and how large its context is."""

from msgspec import Struct

from fireside.runtime.status import Share

# Rows of logits that a step may use to check drafted tokens, beyond one for each request.
DRAFT_ROWS = 32


class Plan(Struct, frozen=True):
    # The most tokens in one request, and in all requests together.
    ctx: int
    pool: int
    parallel: int
    threads: int
    kv_type: str = "f16"
    # The most tokens in one step.
    batch: int = 512
    # The ggml devices that hold the last `gpu_layers` layers, in the proportions of `split`.
    # llama.cpp counts the output layer as one more.
    devices: tuple[str, ...] = ()
    split: tuple[float, ...] = ()
    gpu_layers: int = 0
    # The experts of this many layers, from the first, stay on the CPU.
    cpu_experts: int = 0
    shares: tuple[Share, ...] = ()
    paged: bool = False  # The weights outgrow free memory, and must stay mapped from their file.
