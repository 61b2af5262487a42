"""Converts the llama architecture, with a byte-level BPE tokenizer."""

import math
from collections.abc import Callable
from typing import Any

from fireside.runtime.store.convert.source import Checkpoint, expect, require
from fireside.runtime.store.convert.tensors import TensorPool
from fireside.runtime.store.convert.vocabulary import bpe_metadata
from fireside.runtime.store.convert.writer import GgufSpec, OutputTensor

LAYER_TENSORS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
}
# Takes a layer's feed-forward tensors, given the prefix of their names in the repository.
FeedForward = Callable[[TensorPool, str], dict[str, OutputTensor]]


def convert(source: Checkpoint, config: dict[str, Any], tensors: TensorPool) -> list[GgufSpec]:
    return [language_model(source, config, tensors)]


def _dense(tensors: TensorPool, layer: str) -> dict[str, OutputTensor]:
    parts = ("gate", "up", "down")
    return {f"ffn_{part}": tensors.take(f"{layer}.mlp.{part}_proj.weight") for part in parts}


def language_model(
    source: Checkpoint,
    config: dict[str, Any],
    tensors: TensorPool,
    prefix: str = "model",
    architecture: str = "llama",
    feed_forward: FeedForward = _dense,
) -> GgufSpec:
    """Convert a llama model, or a related `architecture` that GGUF and config.json name alike."""
    expect(config, model_type=architecture, hidden_act="silu", attention_bias=False, mlp_bias=False)
    expect(config, rope_interleaved=False, partial_rotary_factor=1)
    num_heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // num_heads
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope_theta = float(rope.get("rope_theta", config.get("rope_theta", 10000)))

    gguf_tensors = {
        "token_embd.weight": tensors.take(f"{prefix}.embed_tokens.weight"),
        "output_norm.weight": tensors.take(f"{prefix}.norm.weight"),
        **_rope_factors(rope, rope_theta, head_dim),
    }
    if not config.get("tie_word_embeddings"):
        gguf_tensors["output.weight"] = tensors.take("lm_head.weight")
    for n in range(config["num_hidden_layers"]):
        layer = f"{prefix}.layers.{n}"
        for gguf_name, hf_name in LAYER_TENSORS.items():
            rope_head_dim = head_dim if gguf_name in ("attn_q", "attn_k") else 0
            tensor = tensors.take(f"{layer}.{hf_name}.weight", rope_head_dim)
            gguf_tensors[f"blk.{n}.{gguf_name}.weight"] = tensor
        for gguf_name, tensor in feed_forward(tensors, layer).items():
            gguf_tensors[f"blk.{n}.{gguf_name}.weight"] = tensor
    tensors.drop("lm_head.weight", "rotary_emb.inv_freq")

    vocab_size = gguf_tensors["token_embd.weight"].shape[0]
    hparams = {
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": config["num_hidden_layers"],
        "vocab_size": vocab_size,
        "attention.head_count": num_heads,
        "attention.head_count_kv": config.get("num_key_value_heads") or num_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps", 1e-6)),
        "rope.dimension_count": head_dim,
        "rope.freq_base": rope_theta,
    }
    metadata = {f"{architecture}.{key}": value for key, value in hparams.items()}
    metadata |= _sampling(source) | bpe_metadata(source, vocab_size, config.get("bos_token_id"))
    return GgufSpec("model.gguf", architecture, metadata, gguf_tensors)


def _rope_factors(
    rope: dict[str, Any], rope_theta: float, head_dim: int
) -> dict[str, OutputTensor]:
    """Llama 3's RoPE scaling: low frequencies slow by `factor`, high ones stay, the rest blend."""
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return {}
    require(kind == "llama3", f"it scales positions by the {kind} method")
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    factors = []
    for pair in range(0, head_dim, 2):
        wavelength = 2 * math.pi * rope_theta ** (pair / head_dim)
        rotations = rope["original_max_position_embeddings"] / wavelength
        smooth = min(1, max(0, (rotations - low) / (high - low)))
        factors.append(1 / (smooth + (1 - smooth) / rope["factor"]))
    return {"rope_freqs.weight": OutputTensor(factors)}


def _sampling(source: Checkpoint) -> dict[str, float]:
    """Convert the sampling defaults in generation_config.json."""
    generation_config = source.json("generation_config.json")
    keys = [
        ("temp", "temperature", float),
        ("top_p", "top_p", float),
        ("top_k", "top_k", int),
        ("min_p", "min_p", float),
        ("penalty_repeat", "repetition_penalty", float),
    ]
    return {
        f"general.sampling.{gguf_name}": kind(generation_config[hf_name])
        for gguf_name, hf_name, kind in keys
        if generation_config.get(hf_name) is not None
    }
