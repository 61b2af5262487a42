"""Converts SmolVLM (Idefics3) into a llama model and a projector for its images."""

from typing import Any

from fireside.runtime.store.convert.llama import language_model
from fireside.runtime.store.convert.naming import Tensors
from fireside.runtime.store.convert.source import Original, expect
from fireside.runtime.store.convert.writer import Output

VISION = "model.vision_model"
LAYER = {
    "ln1": "layer_norm1",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_out": "self_attn.out_proj",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}


def convert(source: Original, config: dict[str, Any], tensors: Tensors) -> list[Output]:
    text = config["text_config"] | {"tie_word_embeddings": "lm_head.weight" not in tensors.left}
    model = language_model(source, text, tensors, "model.text_model")
    return [model, _projector(source, config, tensors)]


def _projector(source: Original, config: dict[str, Any], tensors: Tensors) -> Output:
    vision, images = config["vision_config"], source.json("preprocessor_config.json")
    expect(vision, hidden_act="gelu_pytorch_tanh")
    positions = tensors.take(f"{VISION}.embeddings.position_embedding.weight", exact=True)
    named = {
        "v.position_embd.weight": positions,
        "mm.model.fc.weight": tensors.take("model.connector.modality_projection.proj.weight"),
        **tensors.with_bias("v.patch_embd", f"{VISION}.embeddings.patch_embedding"),
        **tensors.with_bias("v.post_ln", f"{VISION}.post_layernorm"),
    }
    # Configs leave out the values that are Transformers' defaults.
    layers = vision.get("num_hidden_layers", 12)
    for n in range(layers):
        for ours, theirs in LAYER.items():
            named |= tensors.with_bias(f"v.blk.{n}.{ours}", f"{VISION}.encoder.layers.{n}.{theirs}")
    keys = {
        "has_vision_encoder": True,
        "projector_type": "idefics3",
        "use_gelu": True,
        "vision.image_size": vision["image_size"],
        # The repository scales every image up to as many as 17 tiles, which takes a CPU minutes.
        "vision.preproc_image_size": vision["image_size"],
        "vision.patch_size": vision["patch_size"],
        "vision.embedding_length": positions.shape[1],
        "vision.feed_forward_length": named["v.blk.0.ffn_up.weight"].shape[0],
        "vision.projection_dim": config["text_config"]["hidden_size"],
        "vision.block_count": layers,
        "vision.attention.head_count": vision.get("num_attention_heads", 16),
        "vision.attention.layer_norm_epsilon": float(vision.get("layer_norm_eps", 1e-6)),
        "vision.projector.scale_factor": config.get("scale_factor", 2),
        "vision.image_mean": list(map(float, images["image_mean"])),
        "vision.image_std": list(map(float, images["image_std"])),
    }
    return Output("mmproj.gguf", "clip", {f"clip.{k}": value for k, value in keys.items()}, named)
