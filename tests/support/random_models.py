"""Tiny models with random weights, one for each kind of cache."""

import numpy as np
from gguf import GGUFWriter, TokenType

from tests.support.scripted import CHATML

WIDTH, HEADS, HEAD, HIDDEN, LAYERS = 128, 2, 64, 128, 4
WINDOW = 32
EXPERTS = 4
TOKENS = 262
# The linear-attention layers of the hybrid.
STATE, KEY_HEADS, VALUE_HEADS, KERNEL = 32, 2, 4, 4


def random_model(path, architecture, context=8192):
    """`architecture` is llama, gemma3 (sliding window), qwen35 (hybrid) or mixtral (experts)."""
    write(describe(path, architecture, context), noise(shapes(architecture)))
    return path


def describe(path, architecture, context=8192, layers=LAYERS, width=WIDTH):
    """Return a GGUF writer that has all of a model's metadata, but no tensors."""
    writer = GGUFWriter(path, "llama" if architecture == "mixtral" else architecture)
    _add_vocabulary(writer)
    writer.add_context_length(context)
    writer.add_block_count(layers)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(HEADS)
    writer.add_key_length(HEAD)
    writer.add_value_length(HEAD)
    writer.add_rope_dimension_count(HEAD)
    writer.add_layer_norm_rms_eps(1e-6)
    if architecture == "mixtral":
        writer.add_expert_count(EXPERTS)
        # Use every expert, since rounding could change which are chosen.
        writer.add_expert_used_count(EXPERTS)
    if architecture == "gemma3":
        writer.add_sliding_window(WINDOW)
        writer.add_sliding_window_pattern(2)
    if architecture.startswith("gemma4"):
        writer.add_sliding_window(WINDOW)
        writer.add_sliding_window_pattern([layer % 2 == 0 for layer in range(layers)])
        writer.add_embedding_length_per_layer_input(0)
        writer.add_key_length_swa(HEAD)
        writer.add_value_length_swa(HEAD)
    if architecture == "qwen35":
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(KERNEL)
        writer.add_ssm_state_size(STATE)
        writer.add_ssm_group_count(KEY_HEADS)
        writer.add_ssm_time_step_rank(VALUE_HEADS)
        writer.add_ssm_inner_size(STATE * VALUE_HEADS)
        writer.add_full_attention_interval(2)
    return writer


def shapes(architecture):
    by_name = {"token_embd": (TOKENS, WIDTH), "output": (TOKENS, WIDTH), "output_norm": (WIDTH,)}
    for layer in range(LAYERS):
        by_name |= {
            f"blk.{layer}.{name}": s for name, s in layer_shapes(architecture, layer).items()
        }
    return by_name | ({"rope_freqs": (HEAD // 2,)} if architecture == "gemma4" else {})


def random_projector(path, kind="gemma3"):
    """A projector that makes 16 tokens of an image. These models lack the markers of idefics3."""
    writer = GGUFWriter(path, "clip")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_string("clip.projector_type", kind)
    writer.add_bool("clip.use_gelu", True)
    sizes = {"image_size": 64, "preproc_image_size": 64, "patch_size": 8, "block_count": 1}
    sizes |= dict.fromkeys(["embedding_length", "feed_forward_length", "projection_dim"], WIDTH)
    for key, size in (sizes | {"attention.head_count": HEADS, "projector.scale_factor": 2}).items():
        writer.add_uint32(f"clip.vision.{key}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    writer.add_array("clip.vision.image_mean", [0.5] * 3)
    writer.add_array("clip.vision.image_std", [0.5] * 3)
    shapes = {"v.patch_embd": (WIDTH, 3, 8, 8), "v.position_embd": (64, WIDTH)}
    for name in ["attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"]:
        shapes[f"v.blk.0.{name}"] = (WIDTH, WIDTH)
    shapes |= dict.fromkeys(["v.blk.0.ln1", "v.blk.0.ln2"], (WIDTH,))
    if kind == "idefics3":
        shapes["mm.model.fc"] = (WIDTH, 4 * WIDTH)
    else:
        shapes |= {"mm.input_projection": (WIDTH, WIDTH), "mm.soft_emb_norm": (WIDTH,)}
    write(writer, noise(shapes))
    return path


def noise(shapes):
    """Return random tensors of these shapes."""
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        if name.endswith("ssm_a"):
            # A slow decay, so that the state remembers tokens from long ago.
            tensors[name] = np.full(shape, -0.01)
        elif "norm" in name or name == "rope_freqs":
            tensors[name] = np.ones(shape)
        else:
            tensors[name] = rng.normal(0, shape[-1] ** -0.5, shape)
    return tensors


def write(writer, tensors):
    for name, values in tensors.items():
        full_name = name if name.endswith(("bias", "ssm_a")) else f"{name}.weight"
        writer.add_tensor(full_name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def layer_shapes(architecture, layer):
    square, norm = (WIDTH, WIDTH), (WIDTH,)
    common = {"attn_norm": norm, "ffn_gate": square, "ffn_up": square, "ffn_down": square}
    attention = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], square)
    head_norms = dict.fromkeys(["attn_q_norm", "attn_k_norm"], (HEAD,))
    if architecture == "llama":
        return common | attention | {"ffn_norm": norm}
    if architecture == "mixtral":
        experts = {f"ffn_{name}_exps": (EXPERTS, *square) for name in ["gate", "up", "down"]}
        norms = dict.fromkeys(["attn_norm", "ffn_norm"], norm)
        return attention | norms | experts | {"ffn_gate_inp": (EXPERTS, WIDTH)}
    if architecture == "qwen3":
        return common | attention | head_norms | {"ffn_norm": norm}
    common["post_attention_norm"] = norm
    if architecture.startswith("gemma"):
        return common | attention | head_norms | {"ffn_norm": norm, "post_ffw_norm": norm}
    if layer % 2:
        return common | attention | head_norms | {"attn_q": (2 * WIDTH, WIDTH)}
    inner = STATE * VALUE_HEADS
    mixed = 2 * STATE * KEY_HEADS + inner
    return common | {
        "attn_qkv": (mixed, WIDTH),
        "attn_gate": (inner, WIDTH),
        "ssm_conv1d": (mixed, KERNEL),
        "ssm_dt.bias": (VALUE_HEADS,),
        "ssm_a": (VALUE_HEADS,),
        "ssm_beta": (VALUE_HEADS, WIDTH),
        "ssm_alpha": (VALUE_HEADS, WIDTH),
        "ssm_norm": (STATE,),
        "ssm_out": (WIDTH, inner),
    }


def _add_vocabulary(writer):
    controls = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    tokens = ["<unk>", *controls, "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * len(controls), TokenType.NORMAL]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types(types + [TokenType.BYTE] * 256)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_add_space_prefix(False)
    writer.add_chat_template(CHATML)
