"""Time the CPU and the GPUs on two made-up models, and keep the results.

A deep, narrow model gives the fixed cost of a layer, and a shallow, wide one the bandwidth. Both
are loaded as a real model is, so the kernels that would run it are the ones that are timed.

Run as a program, this times every device that has no fresh result.
"""

import math
import os
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import llama_cpp
import numpy as np

from fireside.runtime.core import hardware
from fireside.runtime.core.errors import FiresideError
from fireside.runtime.ipc.plan import Plan
from fireside.runtime.llama import devices, kernels
from fireside.runtime.llama.backend import Feed
from fireside.runtime.llama.context import Context
from fireside.runtime.llama.model import Model
from fireside.runtime.placement import speed_cache
from fireside.runtime.placement.contention import ContentionMeter
from fireside.runtime.placement.sizes import Device
from fireside.runtime.placement.speed import CPU, DeviceSpeed, competes_with_cpu
from fireside.runtime.placement.speed_cache import Measurement


class Shape(NamedTuple):
    num_layers: int
    hidden_size: int
    ffn_size: int
    num_heads: int
    num_kv_heads: int


# The wide one takes 326 MB, which outgrows the cache of a GPU or of a desktop's processor.
NARROW, WIDE = Shape(32, 512, 1536, 8, 2), Shape(3, 4096, 12288, 32, 8)
VOCAB_SIZE, PREFILL_TOKENS = 256, 64
# The two models, and their copies in the layout of the CPU's kernels.
NEEDED_BYTES = 800 * 10**6
DURATION_S = 0.4
# A timing takes seconds, so even on a busy machine it is not repeated at every load.
BUSY_LIFETIME_S = 600


def cached(gpu: Device | None) -> Measurement | None:
    """The last timing of a GPU, or else of the CPU with the kernels that run now."""
    found = speed_cache.read().get(gpu.name if gpu else CPU)
    return found if found and found.subject == _subject(gpu) else None


def device_speed(gpu: Device | None = None, *, with_prefill: bool = False) -> DeviceSpeed | None:
    """The speed of a GPU, or else of the CPU. It is timed now unless a fresh result is cached.

    None if the device has never been timed, and there is no memory or disk space to do so.
    """
    last = cached(gpu)
    if last and with_prefill and not last.speed.prefill_bytes_per_s:
        last = None
    if last and not last.is_stale:
        return last.speed
    if hardware.free_memory() > NEEDED_BYTES and (not gpu or gpu.usable_bytes > NEEDED_BYTES):
        with suppress(FiresideError, OSError):
            meter = ContentionMeter(1 if gpu else hardware.num_cores())
            speed = time_device(gpu.name if gpu else "", with_prefill)
            timed = Measurement(speed, meter.contended_cpus() > 0, _subject(gpu), gpu)
            last = speed_cache.store(gpu.name if gpu else CPU, timed, BUSY_LIFETIME_S)
    return last.speed if last else None


def _subject(gpu: Device | None) -> str:
    return gpu.description if gpu else kernels.plug_in().instructions


def lacks_avx2() -> bool:
    """Whether the processor has AVX2, and ggml was built without it."""
    built_with = llama_cpp.llama_print_system_info()
    return "avx2" in hardware.processor_features() and b"AVX2 = 1" not in built_with


def time_device(device: str, with_prefill: bool) -> DeviceSpeed:
    """Time the ggml device of this name, or the CPU if it is empty."""
    with (
        _loaded(NARROW, device) as (narrow, narrow_bytes),
        _loaded(WIDE, device) as (wide, wide_bytes),
    ):
        narrow_s, wide_s = _step_seconds([narrow, wide], 1)
        prefill_s = _step_seconds([wide], PREFILL_TOKENS)[0] if with_prefill else math.inf
    # Solve `seconds = bytes / bytes_per_s + layers * layer_s` for the two. The output layer counts
    # as one, as it does in a plan.
    narrow_layers, wide_layers = NARROW.num_layers + 1, WIDE.num_layers + 1
    ratio = narrow_bytes / wide_bytes
    layer_s = (narrow_s - ratio * wide_s) / (narrow_layers - ratio * wide_layers)
    # Noise must not leave either term negative.
    layer_s = min(max(0.0, layer_s), wide_s / wide_layers / 2)
    read_s = wide_s - wide_layers * layer_s
    return DeviceSpeed(wide_bytes / read_s, layer_s, wide_bytes * PREFILL_TOKENS / prefill_s)


def _step_seconds(contexts: list[Context], num_tokens: int) -> list[float]:
    """Time a step of each model. They take turns, so that none stays in the device's cache."""

    def step(context: Context) -> float:
        context.truncate(0, 0)
        started_at = time.perf_counter()
        context.decode([Feed(0, 0, [0] * num_tokens, 1)])
        return time.perf_counter() - started_at

    # The first step of each size pages the weights in, and on a GPU it may compile kernels.
    for context in contexts:
        step(context)
    rounds: list[list[float]] = []
    while sum(map(sum, rounds)) < DURATION_S:
        rounds.append([step(context) for context in contexts])
    return [statistics.median_low(times_s) for times_s in zip(*rounds, strict=True)]


@contextmanager
def _loaded(shape: Shape, device: str) -> Iterator[tuple[Context, int]]:
    """Yield a context on a model of this shape, and the bytes of its weights."""
    plan = Plan(
        ctx=256,
        kv_cells=256,
        num_slots=1,
        threads=hardware.num_cores(),
        max_batch_tokens=PREFILL_TOKENS,
        devices=(device,) if device else (),
        gpu_layers=shape.num_layers + 1 if device else 0,
    )
    with ExitStack() as stack:
        path = Path(stack.enter_context(TemporaryDirectory()), "speed-test.gguf")
        num_bytes = _write_model(path, shape)
        model = Model(path, plan)
        stack.callback(model.close)
        context = Context(model, plan)
        stack.callback(context.close)
        yield context, num_bytes


def _write_model(path: Path, shape: Shape) -> int:
    """Write a model in Q4_K, and return its weights' bytes. They are zeros, so it can be sparse."""
    import gguf

    hidden, ffn = shape.hidden_size, shape.ffn_size
    kv = hidden // shape.num_heads * shape.num_kv_heads
    block = {
        **dict.fromkeys(["attn_norm", "ffn_norm"], (hidden,)),
        **dict.fromkeys(["attn_q", "attn_output"], (hidden, hidden)),
        **dict.fromkeys(["attn_k", "attn_v"], (kv, hidden)),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (ffn, hidden)),
        "ffn_down": (hidden, ffn),
    }
    tensors = {"token_embd": (VOCAB_SIZE, hidden), "output_norm": (hidden,)}
    for layer in range(shape.num_layers):
        tensors |= {f"blk.{layer}.{name}": dimensions for name, dimensions in block.items()}

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(VOCAB_SIZE)
    writer.add_context_length(256)
    writer.add_block_count(shape.num_layers)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(ffn)
    writer.add_head_count(shape.num_heads)
    writer.add_head_count_kv(shape.num_kv_heads)
    writer.add_layer_norm_rms_eps(1e-6)
    total_bytes = 0
    for name, dimensions in tensors.items():
        kind = gguf.GGMLQuantizationType["Q4_K" if len(dimensions) > 1 else "F32"]
        num_bytes = math.prod(gguf.quant_shape_to_byte_shape(dimensions, kind))
        writer.add_tensor_info(f"{name}.weight", dimensions, np.dtype("f4"), num_bytes, kind)
        total_bytes += writer.ggml_pad(num_bytes, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + total_bytes)
    return total_bytes


if __name__ == "__main__":
    found = devices.gpus()
    for each in [None, *found]:
        device_speed(each, with_prefill=competes_with_cpu(found))
