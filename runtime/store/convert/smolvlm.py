"""Converts SmolVLM (Idefics3) into a llama model and a projector for its images."""

from fireside.runtime.store.convert.llama import language_model
from fireside.runtime.store.convert.source import Checkpoint, expect
from fireside.runtime.store.convert.writer import GgufSpec

VISION = "model.vision_model"
LAYER_TENSORS = {
    "ln1": "layer_norm1",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_out": "self_attn.out_proj",
    "ln2": "layer_norm2",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}


def convert(source: Checkpoint) -> list[GgufSpec]:
    is_tied = "lm_head.weight" not in source.unused
    text = source.config["text_config"] | {"tie_word_embeddings": is_tied}
    return [language_model(source, text, prefix="model.text_model"), _projector(source)]


def _projector(source: Checkpoint) -> GgufSpec:
    vision, images = source.config["vision_config"], source.json("preprocessor_config.json")
    expect(vision, hidden_act="gelu_pytorch_tanh")
    positions = source.take(f"{VISION}.embeddings.position_embedding.weight", keep_f32=True)
    gguf_tensors = {
        "v.position_embd.weight": positions,
        "mm.model.fc.weight": source.take("model.connector.modality_projection.proj.weight"),
        **source.take_with_bias("v.patch_embd", f"{VISION}.embeddings.patch_embedding"),
        **source.take_with_bias("v.post_ln", f"{VISION}.post_layernorm"),
    }
    # Configs leave out the values that are Transformers' defaults.
    num_layers = vision.get("num_hidden_layers", 12)
    for n in range(num_layers):
        for gguf_name, hf_name in LAYER_TENSORS.items():
            gguf_tensors |= source.take_with_bias(
                f"v.blk.{n}.{gguf_name}", f"{VISION}.encoder.layers.{n}.{hf_name}"
            )
    keys = {
        "has_vision_encoder": True,
        "projector_type": "idefics3",
        "use_gelu": True,
        "vision.image_size": vision["image_size"],
        # The repository scales every image up to as many as 17 tiles, which takes a CPU minutes.
        "vision.preproc_image_size": vision["image_size"],
        "vision.patch_size": vision["patch_size"],
        "vision.embedding_length": positions.shape[1],
        "vision.feed_forward_length": gguf_tensors["v.blk.0.ffn_up.weight"].shape[0],
        "vision.projection_dim": source.config["text_config"]["hidden_size"],
        "vision.block_count": num_layers,
        "vision.attention.head_count": vision.get("num_attention_heads", 16),
        "vision.attention.layer_norm_epsilon": float(vision.get("layer_norm_eps", 1e-6)),
        "vision.projector.scale_factor": source.config.get("scale_factor", 2),
        "vision.image_mean": list(map(float, images["image_mean"])),
        "vision.image_std": list(map(float, images["image_std"])),
    }
    metadata = {f"clip.{key}": value for key, value in keys.items()}
    return GgufSpec("mmproj.gguf", "clip", metadata, gguf_tensors)
