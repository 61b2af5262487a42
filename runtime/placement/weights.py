"""A model's weights layer by layer, from its header."""

import re

from fireside.runtime.placement.sizes import Weights
from fireside.runtime.store.header import Header

# llama.cpp leaves a table of per-layer embeddings larger than this on disk, and reads single rows.
LAZY_TABLE = 4 * 2**30
EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"


def layered(header: Header) -> Weights:
    layers = [0] * (max(header.layers, 1) + 1)
    experts = list(layers)
    embeddings = 0
    for name, size in header.tensors.items():
        if is_nextn(header, name):
            continue
        if 0 <= (block := _block(name)) < header.layers:
            layers[block] += size
            if re.search(EXPERTS, name):
                experts[block] += size
        elif name.startswith("output"):
            layers[-1] += size
        elif name != "per_layer_token_embd.weight" or size <= LAZY_TABLE:
            embeddings += size
    tied = 0 if "output.weight" in header.tensors else header.tensors.get("token_embd.weight", 0)
    layers[-1] += tied
    return Weights(layers, experts, embeddings, tied)


def _block(name: str) -> int:
    found = re.search(r"blk\.(\d+)\.", name)
    return int(found[1]) if found else -1


def is_nextn(header: Header, name: str) -> bool:
    """Whether a tensor is in a draft head's block, which is loaded only with the head."""
    count = header.number(f"{header.architecture}.nextn_predict_layers")
    return count > 0 and header.layers - count <= _block(name) < header.layers
