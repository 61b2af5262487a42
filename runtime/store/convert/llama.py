"""Converts llama and its relatives, SmolLM3 and Granite 3, with a byte-level BPE tokenizer."""

import math
from collections.abc import Callable
from typing import Any

from msgspec import structs

from fireside.runtime.store.convert.source import Checkpoint, Tensor, expect, require
from fireside.runtime.store.convert.vocabulary import bpe_metadata
from fireside.runtime.store.convert.writer import GgufSpec

LAYER_TENSORS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
}
GRANITE_SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
# Every fourth layer of SmolLM3 has no rotary embedding. llama.cpp has this built in.
NO_ROPE_INTERVAL = 4
# Takes a layer's feed-forward tensors, given the prefix of their names in the repository.
FeedForward = Callable[[Checkpoint, str], dict[str, Tensor]]


def convert(source: Checkpoint) -> list[GgufSpec]:
    return [language_model(source, source.config)]


def convert_smollm3(source: Checkpoint) -> list[GgufSpec]:
    # Configs leave out the values that are Transformers' defaults.
    config = {"tie_word_embeddings": True, "rope_theta": 2e6} | source.config
    uses_rope = [(n + 1) % NO_ROPE_INTERVAL != 0 for n in range(source.config["num_hidden_layers"])]
    expect(config, no_rope_layer_interval=NO_ROPE_INTERVAL, no_rope_layers=uses_rope)
    expect(config, use_sliding_window=False, rope_scaling=None)
    return [language_model(source, config, architecture="smollm3")]


def convert_granite(source: Checkpoint) -> list[GgufSpec]:
    """Convert a llama model with four scale factors, dense or with experts."""
    config, name = source.config, source.config["model_type"]
    has_experts = name == "granitemoe"
    model = language_model(source, config, name, _experts if has_experts else _dense)
    if has_experts:
        model.metadata["granitemoe.expert_count"] = config["num_local_experts"]
        model.metadata["granitemoe.expert_used_count"] = config["num_experts_per_tok"]
    for gguf_name, hf_name in GRANITE_SCALES.items():
        model.metadata[f"{name}.{gguf_name}"] = float(config.get(hf_name, 1))
    return [model]


def _experts(source: Checkpoint, layer: str) -> dict[str, Tensor]:
    prefix = f"{layer}.block_sparse_moe"
    # Each expert's gate and up projections are stored as one matrix, the gate's rows first.
    fused = source.take(f"{prefix}.input_linear.weight")
    require(len(fused.shape) == 3 and fused.shape[1] % 2 == 0, "its experts have an unusual shape")
    shape = (fused.shape[0], fused.shape[1] // 2, fused.shape[2])
    return {
        "ffn_gate_inp": source.take(f"{prefix}.router.layer.weight", keep_f32=True),
        "ffn_gate_exps": structs.replace(fused, shape=shape, half=0),
        "ffn_up_exps": structs.replace(fused, shape=shape, half=1),
        "ffn_down_exps": source.take(f"{prefix}.output_linear.weight"),
    }


def _dense(source: Checkpoint, layer: str) -> dict[str, Tensor]:
    parts = ("gate", "up", "down")
    return {f"ffn_{part}": source.take(f"{layer}.mlp.{part}_proj.weight") for part in parts}


def language_model(
    source: Checkpoint,
    config: dict[str, Any],
    architecture: str = "llama",
    feed_forward: FeedForward = _dense,
    prefix: str = "model",
) -> GgufSpec:
    """Convert a llama model, or a related `architecture` that GGUF and config.json name alike."""
    expect(config, model_type=architecture, hidden_act="silu", attention_bias=False, mlp_bias=False)
    expect(config, rope_interleaved=False, partial_rotary_factor=1)
    num_heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // num_heads
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope_theta = float(rope.get("rope_theta", config.get("rope_theta", 10000)))

    gguf_tensors = {
        "token_embd.weight": source.take(f"{prefix}.embed_tokens.weight"),
        "output_norm.weight": source.take(f"{prefix}.norm.weight"),
        **_rope_factors(rope, rope_theta, head_dim),
    }
    if not config.get("tie_word_embeddings"):
        gguf_tensors["output.weight"] = source.take("lm_head.weight")
    for n in range(config["num_hidden_layers"]):
        layer = f"{prefix}.layers.{n}"
        for gguf_name, hf_name in LAYER_TENSORS.items():
            rope_head_dim = head_dim if gguf_name in ("attn_q", "attn_k") else 0
            tensor = source.take(f"{layer}.{hf_name}.weight", rope_head_dim)
            gguf_tensors[f"blk.{n}.{gguf_name}.weight"] = tensor
        for gguf_name, tensor in feed_forward(source, layer).items():
            gguf_tensors[f"blk.{n}.{gguf_name}.weight"] = tensor
    source.drop("lm_head.weight", "rotary_emb.inv_freq")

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


def _rope_factors(rope: dict[str, Any], rope_theta: float, head_dim: int) -> dict[str, Tensor]:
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
    return {"rope_freqs.weight": Tensor((len(factors),), values=factors)}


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
