"""The files of tiny safetensors repositories, with random weights."""

import json

import numpy as np

# One block of a K-quant.
WIDTH = 256
EXPERTS, EXPERT_WIDTH = 4, 512
MOE = {"model_type": "granitemoe", "num_local_experts": EXPERTS, "num_experts_per_tok": 2}
MOE |= {"intermediate_size": EXPERT_WIDTH}


def tiny_weights(config=(), extra=()):
    config = dict(config)
    layer = {f"self_attn.{part}_proj": (WIDTH, WIDTH) for part in "qkvo"}
    if config.get("model_type") == "granitemoe":
        layer["block_sparse_moe.router.layer"] = (EXPERTS, WIDTH)
        layer["block_sparse_moe.input_linear"] = (EXPERTS, 2 * EXPERT_WIDTH, WIDTH)
        layer["block_sparse_moe.output_linear"] = (EXPERTS, WIDTH, EXPERT_WIDTH)
    else:
        layer |= {f"mlp.{part}_proj": (WIDTH, WIDTH) for part in ("gate", "up", "down")}
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm", *extra), (WIDTH,))
    shapes = {"embed_tokens": (3, WIDTH), "norm": (WIDTH,)}
    for n in range(config.get("num_hidden_layers", 1)):
        shapes |= {f"layers.{n}.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(0)
    return {
        f"model.{name}.weight": random.normal(1 if "norm" in name else 0, 0.1, shape).astype("<f2")
        for name, shape in shapes.items()
    }


def tiny_repository(config=(), tokenizer=(), extra=()):
    """A llama model of one layer and one head, unless `config` says otherwise."""
    settings = {"model_type": "llama", "hidden_size": WIDTH, "intermediate_size": WIDTH}
    settings |= {"num_attention_heads": 1, "num_hidden_layers": 1, "max_position_embeddings": 64}
    words = {
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]},
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        "added_tokens": [],
    }
    files = {
        "config.json": settings | {"tie_word_embeddings": True} | dict(config),
        "tokenizer.json": words | dict(tokenizer),
        "tokenizer_config.json": {"eos_token": "b"},
    }
    weights = {"model.safetensors": safetensors(tiny_weights(config, extra))}
    return weights | {name: json.dumps(value).encode() for name, value in files.items()}


def safetensors(weights):
    entries, data = {}, b""
    for name, values in weights.items():
        offsets = [len(data), len(data) + values.nbytes]
        entries[name] = {"dtype": "F16", "shape": values.shape, "data_offsets": offsets}
        data += values.tobytes()
    header = json.dumps(entries).encode()
    return len(header).to_bytes(8, "little") + header + data
