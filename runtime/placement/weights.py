"""Sum a model's tensors by layer, from its GGUF header."""

import re

from fireside.runtime.placement.sizes import Weights
from fireside.runtime.store.header import Header

# llama.cpp leaves a table of per-layer embeddings larger than this on disk, and reads single rows.
MAX_RESIDENT_TABLE_BYTES = 4 * 2**30
EXPERT_TENSORS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"


def weight_sizes(header: Header) -> Weights:
    layers = [0] * (max(header.num_layers, 1) + 1)
    experts = list(layers)
    embeddings = 0
    for name, size in header.tensor_bytes.items():
        if is_head_tensor(header, name):
            continue
        if 0 <= (block := _block_index(name)) < header.num_layers:
            layers[block] += size
            if re.search(EXPERT_TENSORS, name):
                experts[block] += size
        elif name.startswith("output"):
            layers[-1] += size
        elif name != "per_layer_token_embd.weight" or size <= MAX_RESIDENT_TABLE_BYTES:
            embeddings += size
    tied = (
        0
        if "output.weight" in header.tensor_bytes
        else header.tensor_bytes.get("token_embd.weight", 0)
    )
    layers[-1] += tied
    num_experts = header.get_int(f"{header.architecture}.expert_count")
    num_active = header.get_int(f"{header.architecture}.expert_used_count")
    active_fraction = num_active / num_experts if 0 < num_active < num_experts else 1.0
    return Weights(layers, experts, embeddings, tied, active_fraction=active_fraction)


def _block_index(name: str) -> int:
    """The number in a name such as `blk.7.attn_q.weight`, or -1."""
    match = re.search(r"blk\.(\d+)\.", name)
    return int(match[1]) if match else -1


def is_head_tensor(header: Header, name: str) -> bool:
    """Whether a tensor is in a draft head's (NextN) block, which is loaded only with the head."""
    num_head_layers = header.get_int(f"{header.architecture}.nextn_predict_layers")
    return (
        num_head_layers > 0
        and header.num_layers - num_head_layers <= _block_index(name) < header.num_layers
    )
