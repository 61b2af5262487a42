"""The self-test that a new build of the bindings must pass, as a program.

It runs a tiny model on the CPU and on each GPU, and fails if the results differ.
Only ggml's own kernels take part.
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
from fireside.runtime.llama.graph import quantize_rows
from fireside.runtime.llama.library import device_by_name, view
from fireside.runtime.llama.synthetic import VOCAB_SIZE, Shape, open_writer

# DIM is the hidden size, the feed-forward size and the size of the vocabulary.
DIM, NUM_HEADS, PROMPT_TOKENS = VOCAB_SIZE, 4, 32
# The relative error allowed. Each device rounds activations in its own way.
TOLERANCE = 0.1
Quant = gguf.GGMLQuantizationType
# The usual quants, since each has kernels of its own. Only the prompt's last token passes through
# the last block's feed-forward matrices, so it takes two blocks to multiply each by a batch.
NUM_BLOCKS = 2
MATRICES = {
    "token_embd": Quant.Q8_0,
    "output": Quant.Q6_K,
    **{
        f"blk.{block}.{name}": quant
        for block in range(NUM_BLOCKS)
        for name, quant in {
            "attn_q": Quant.Q4_K,
            "attn_k": Quant.Q4_0,
            "attn_v": Quant.Q8_0,
            "attn_output": Quant.Q5_K,
            # A batch of more than 16 tokens goes through cuBLAS or rocBLAS.
            "ffn_gate": Quant.F16,
            # nvcc 13.2 miscompiles this quant.
            "ffn_up": Quant.IQ3_S,
            "ffn_down": Quant.Q6_K,
        }.items()
    },
}


def write_model(path: Path) -> None:
    writer = open_writer(path, Shape(NUM_BLOCKS, DIM, DIM, NUM_HEADS, NUM_HEADS))
    rng = np.random.default_rng(0)
    for name, quant in MATRICES.items():
        weights = rng.standard_normal((DIM, DIM), np.float32) / np.float32(DIM**0.5)
        writer.add_tensor(f"{name}.weight", quantize_rows(weights, int(quant)), raw_dtype=quant)
    norms = [f"blk.{block}.{name}_norm" for block in range(NUM_BLOCKS) for name in ("attn", "ffn")]
    for name in ["output_norm", *norms]:
        writer.add_tensor(f"{name}.weight", np.ones(DIM, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def compute_logits(path: Path, gpu: str = "") -> NDArray[np.float32]:
    """The logits after a prefill and after one decode step, on `gpu` or else on the CPU."""
    handles = (ctypes.c_void_p * 2)(device_by_name(gpu.encode()) if gpu else None)
    model_params = llama_cpp.llama_model_default_params()
    model_params.devices = ctypes.addressof(handles)
    model_params.n_gpu_layers = NUM_BLOCKS + 1 if gpu else 0
    context_params = llama_cpp.llama_context_default_params()
    context_params.n_ctx, context_params.n_threads, context_params.n_threads_batch = 256, 1, 1
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), model_params)
    context: Any = model and llama_cpp.llama_init_from_model(model, context_params)
    if not context:
        sys.exit(f"a tiny model did not load on {gpu or 'the CPU'}")
    logits = []
    for count in (PROMPT_TOKENS, 1):
        tokens = (llama_cpp.llama_token * count)(*range(count))
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, count)):
            sys.exit(f"a step failed on {gpu or 'the CPU'}")
        logits.append(view(llama_cpp.llama_get_logits_ith(context, -1), DIM).copy())
    # Windows cannot delete a mapped file, and Metal aborts at exit if a model is still loaded.
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return np.stack(logits)


def agree(actual: NDArray[np.float32], expected: NDArray[np.float32]) -> bool:
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return bool((errors <= TOLERANCE).all())


def main(needs_gpu: bool) -> None:
    gpus = devices.gpus() if needs_gpu else []
    if needs_gpu and not gpus:
        sys.exit("it finds no GPU")
    # After a failure the model is still mapped, and a failed deletion would hide the cause.
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "tiny.gguf")
        write_model(path)
        expected = compute_logits(path)
        if not (np.isfinite(expected).all() and expected.any()):
            sys.exit("its results on the CPU are not numbers")
        # Beside a discrete GPU, an integrated one is given no layers.
        for gpu in [gpu for gpu in gpus if gpu.kind == "discrete"] or gpus:
            if not agree(compute_logits(path, gpu.name), expected):
                sys.exit(f"its results on {gpu.name} differ from those on the CPU")


if __name__ == "__main__":
    main(needs_gpu=sys.argv[1] != "cpu")
