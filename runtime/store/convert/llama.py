"""Converts the llama architecture, with a byte-level BPE tokenizer."""

import math
from collections.abc import Callable
from typing import Any

from fireside.runtime.store.convert.naming import Tensors
from fireside.runtime.store.convert.source import Original, expect, require
from fireside.runtime.store.convert.vocabulary import byte_pairs
from fireside.runtime.store.convert.writer import Output, Tensor

LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
}
# Takes a layer's feed-forward tensors, given the prefix of their names in the repository.
FeedForward = Callable[[Tensors, str], dict[str, Tensor]]


def convert(source: Original, config: dict[str, Any], tensors: Tensors) -> list[Output]:
    return [language_model(source, config, tensors)]


def _dense(tensors: Tensors, layer: str) -> dict[str, Tensor]:
    parts = ("gate", "up", "down")
    return {f"ffn_{part}": tensors.take(f"{layer}.mlp.{part}_proj.weight") for part in parts}


def language_model(
    source: Original,
    config: dict[str, Any],
    tensors: Tensors,
    prefix: str = "model",
    architecture: str = "llama",
    feed_forward: FeedForward = _dense,
) -> Output:
    """A llama model, or one of a related `architecture`, which GGUF names as config.json does."""
    expect(config, model_type=architecture, hidden_act="silu", attention_bias=False, mlp_bias=False)
    expect(config, rope_interleaved=False, partial_rotary_factor=1)
    heads = config["num_attention_heads"]
    head = config.get("head_dim") or config["hidden_size"] // heads
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base = float(rope.get("rope_theta", config.get("rope_theta", 10000)))

    named = {
        "token_embd.weight": tensors.take(f"{prefix}.embed_tokens.weight"),
        "output_norm.weight": tensors.take(f"{prefix}.norm.weight"),
        **_rope_factors(rope, base, head),
    }
    if not config.get("tie_word_embeddings"):
        named["output.weight"] = tensors.take("lm_head.weight")
    for n in range(config["num_hidden_layers"]):
        layer = f"{prefix}.layers.{n}"
        for ours, theirs in LAYER.items():
            rows = head if ours in ("attn_q", "attn_k") else 0
            named[f"blk.{n}.{ours}.weight"] = tensors.take(f"{layer}.{theirs}.weight", rows)
        for ours, tensor in feed_forward(tensors, layer).items():
            named[f"blk.{n}.{ours}.weight"] = tensor
    tensors.drop("lm_head.weight", "rotary_emb.inv_freq")

    size = named["token_embd.weight"].shape[0]
    shape = {
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": config["num_hidden_layers"],
        "vocab_size": size,
        "attention.head_count": heads,
        "attention.head_count_kv": config.get("num_key_value_heads") or heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps", 1e-6)),
        "rope.dimension_count": head,
        "rope.freq_base": base,
    }
    metadata = {f"{architecture}.{key}": value for key, value in shape.items()}
    metadata |= _sampling(source) | byte_pairs(source, size, config.get("bos_token_id"))
    return Output("model.gguf", architecture, metadata, named)


def _rope_factors(rope: dict[str, Any], base: float, head: int) -> dict[str, Tensor]:
    """Llama 3's RoPE scaling: low frequencies slow by `factor`, high ones stay, the rest blend."""
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return {}
    require(kind == "llama3", f"it scales positions by the {kind} method")
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    factors = []
    for pair in range(0, head, 2):
        turns = rope["original_max_position_embeddings"] / (2 * math.pi * base ** (pair / head))
        kept = min(1, max(0, (turns - low) / (high - low)))
        factors.append(1 / (kept + (1 - kept) / rope["factor"]))
    return {"rope_freqs.weight": Tensor(factors)}


def _sampling(source: Original) -> dict[str, float]:
    """The sampling that the model's makers recommend."""
    given = source.json("generation_config.json")
    keys = [
        ("temp", "temperature", float),
        ("top_p", "top_p", float),
        ("top_k", "top_k", int),
        ("min_p", "min_p", float),
        ("penalty_repeat", "repetition_penalty", float),
    ]
    return {
        f"general.sampling.{ours}": kind(given[theirs])
        for ours, theirs, kind in keys
        if given.get(theirs) is not None
    }
