"""A program that runs steps of a tiny model on the CPU and on each GPU, and fails if they differ.

It is the test that a new engine must pass. Only ggml's own kernels take part.
"""

import ctypes
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import llama_cpp
import numpy as np
from numpy.typing import NDArray

from fireside.runtime.llama import devices
from fireside.runtime.llama.graph import quantised
from fireside.runtime.llama.library import device_named, view

WIDTH, HEADS, PROMPT = 256, 4, 32
# As a share of the logits' size. Each device rounds activations in its own way.
TOLERANCE = 0.1
Quant = gguf.GGMLQuantizationType
# The usual quants, since each has kernels of its own.
MATRICES = {
    "token_embd": Quant.Q8_0,
    "output": Quant.Q6_K,
    "blk.0.attn_q": Quant.Q4_K,
    "blk.0.attn_k": Quant.Q4_0,
    "blk.0.attn_v": Quant.Q8_0,
    "blk.0.attn_output": Quant.Q5_K,
    "blk.0.ffn_gate": Quant.Q4_K,
    "blk.0.ffn_up": Quant.Q4_K,
    "blk.0.ffn_down": Quant.Q6_K,
}


def write_model(path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(WIDTH)
    writer.add_context_length(256)
    writer.add_block_count(1)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-6)
    random = np.random.default_rng(0)
    for name, quant in MATRICES.items():
        weights = random.standard_normal((WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)
        writer.add_tensor(f"{name}.weight", quantised(weights, int(quant)), raw_dtype=quant)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def logits(path: Path, gpu: str = "") -> NDArray[np.float32]:
    """The logits after a prefill and one decode step, on `gpu` or else on the CPU."""
    handles = (ctypes.c_void_p * 2)(device_named(gpu.encode()) if gpu else None)
    params = llama_cpp.llama_model_default_params()
    params.devices, params.n_gpu_layers = ctypes.addressof(handles), 2 if gpu else 0
    options = llama_cpp.llama_context_default_params()
    options.n_ctx, options.n_threads, options.n_threads_batch = 256, 1, 1
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    context: Any = model and llama_cpp.llama_init_from_model(model, options)
    if not context:
        sys.exit(f"a tiny model did not load on {gpu or 'the CPU'}")
    for count in (PROMPT, 1):
        tokens = (llama_cpp.llama_token * count)(*range(count))
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, count)):
            sys.exit(f"a step failed on {gpu or 'the CPU'}")
    return view(llama_cpp.llama_get_logits_ith(context, -1), WIDTH).copy()


def main(needs_gpu: bool) -> None:
    found = devices.gpus() if needs_gpu else []
    if needs_gpu and not found:
        sys.exit("it finds no GPU")
    with TemporaryDirectory() as folder:
        path = Path(folder, "tiny.gguf")
        write_model(path)
        expected = logits(path)
        if not (np.isfinite(expected).all() and expected.any()):
            sys.exit("its results on the CPU are not numbers")
        # Beside a discrete GPU, an integrated one is given no layers.
        for gpu in [gpu for gpu in found if gpu.kind == "discrete"] or found:
            gap = np.linalg.norm(logits(path, gpu.name) - expected) / np.linalg.norm(expected)
            if np.isnan(gap) or gap > TOLERANCE:
                sys.exit(f"its results on {gpu.name} differ from those on the CPU")
    # Metal aborts as the process ends if a model is still loaded.
    os._exit(0)


if __name__ == "__main__":
    main(needs_gpu=sys.argv[1] != "cpu")
