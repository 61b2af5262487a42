"""Tiny models with random weights, one for each kind of cache."""

import numpy as np
from gguf import GGUFWriter, TokenType

from tests.support.scripted import CHATML

WIDTH, HEADS, HEAD, HIDDEN, LAYERS = 128, 2, 64, 128, 4
WINDOW = 32
# The linear-attention layers of the hybrid.
STATE, KEY_HEADS, VALUE_HEADS, KERNEL = 32, 2, 4, 4


def random_model(path, architecture, context=8192):
    """`architecture` is llama (full attention), gemma3 (sliding window) or qwen35 (hybrid)."""
    chance = np.random.default_rng(0)
    writer = GGUFWriter(path, architecture)
    size = _add_vocabulary(writer)
    writer.add_context_length(context)
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(HEADS)
    writer.add_key_length(HEAD)
    writer.add_value_length(HEAD)
    writer.add_rope_dimension_count(HEAD)
    writer.add_layer_norm_rms_eps(1e-6)
    if architecture == "gemma3":
        writer.add_sliding_window(WINDOW)
        writer.add_sliding_window_pattern(2)
    if architecture == "qwen35":
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_ssm_conv_kernel(KERNEL)
        writer.add_ssm_state_size(STATE)
        writer.add_ssm_group_count(KEY_HEADS)
        writer.add_ssm_time_step_rank(VALUE_HEADS)
        writer.add_ssm_inner_size(STATE * VALUE_HEADS)
        writer.add_full_attention_interval(2)

    shapes = {"token_embd": (size, WIDTH), "output": (size, WIDTH), "output_norm": (WIDTH,)}
    for layer in range(LAYERS):
        shapes |= {f"blk.{layer}.{name}": s for name, s in _layer(architecture, layer).items()}
    for name, shape in shapes.items():
        if name.endswith("ssm_a"):
            # A slow decay, so that the state remembers tokens from long ago.
            writer.add_tensor(name, np.full(shape, -0.01, np.float32))
            continue
        values = np.ones(shape) if "norm" in name else chance.normal(0, shape[-1] ** -0.5, shape)
        writer.add_tensor(name if "bias" in name else f"{name}.weight", values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _layer(architecture, layer):
    square, norm = (WIDTH, WIDTH), (WIDTH,)
    common = {"attn_norm": norm, "ffn_gate": square, "ffn_up": square, "ffn_down": square}
    attention = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], square)
    head_norms = dict.fromkeys(["attn_q_norm", "attn_k_norm"], (HEAD,))
    if architecture == "llama":
        return common | attention | {"ffn_norm": norm}
    common["post_attention_norm"] = norm
    if architecture == "gemma3":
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
    return len(tokens)
