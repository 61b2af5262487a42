"""Files with the real shapes of the catalogue's models and no weights, which take no disk space.

The dimensions are those of the models' public configurations. Each tensor's type follows the usual
recipe of the quant, so a file's size is near the real one's but not equal to it. The feed-forward
widths of Gemma's and gpt-oss's draft heads are estimates.
"""

import math
import os
import sys

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGUFWriter
from gguf import GGMLQuantizationType as Type

F32, Q4_0, Q4_K, Q5_K, Q6_K, Q8_0 = Type.F32, Type.Q4_0, Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.Q8_0
ALIGNMENT = 32


def write(path, architecture, vocabulary, settings, tensors):
    """`tensors` gives each name a type and then its dimensions, in ggml's order."""
    if sys.platform == "win32":
        pytest.skip("on Windows the file would take its whole size on disk")
    writer = GGUFWriter(path, architecture)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(vocabulary)
    writer.add_layer_norm_rms_eps(1e-6)
    for key, value in settings.items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{architecture}.{key}", value)
    total = 0
    for name, (kind, *dimensions) in tensors.items():
        block, block_bytes = GGML_QUANT_SIZES[kind]
        size = math.prod(dimensions) // block * block_bytes
        full_name = name if name.endswith(("bias", ".scale", "ssm_a")) else f"{name}.weight"
        writer.add_tensor_info(
            full_name, dimensions[::-1], np.dtype("float32"), size, raw_dtype=kind
        )
        total += size + -size % ALIGNMENT
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + ALIGNMENT + total)
    return path


def base_settings(layers, hidden_size, ffn_size, heads, kv_heads, head, context):
    return {
        "block_count": layers,
        "embedding_length": hidden_size,
        "feed_forward_length": ffn_size,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "context_length": context,
    }


def experts(count, used, ffn_size):
    return {
        "expert_count": count,
        "expert_used_count": used,
        "expert_feed_forward_length": ffn_size,
    }


def embeddings_and_output(hidden_size, vocabulary, embeddings, output=None):
    tensors = {
        "token_embd": (embeddings, hidden_size, vocabulary),
        "output_norm": (F32, hidden_size),
    }
    return tensors | ({"output": (output, hidden_size, vocabulary)} if output else {})


def norms(hidden_size, *names):
    return dict.fromkeys(names, (F32, hidden_size))


def attention(kind, hidden_size, queries, keys):
    tensors = dict.fromkeys(["attn_k", "attn_v"], (kind, hidden_size, keys))
    return tensors | {
        "attn_q": (kind, hidden_size, queries),
        "attn_output": (kind, queries, hidden_size),
    }


def feed_forward(kind, down, hidden_size, ffn_size, suffix="", count=()):
    tensors = dict.fromkeys(
        [f"ffn_gate{suffix}", f"ffn_up{suffix}"], (kind, hidden_size, ffn_size, *count)
    )
    return tensors | {f"ffn_down{suffix}": (down, ffn_size, hidden_size, *count)}


def block(layer, tensors):
    return {f"blk.{layer}.{name}": tensor for name, tensor in tensors.items()}


def q4_k_m_type(kind, layer, layers):
    """Q4_K_M gives six bits to some tensors of the first and last layers, and of every third."""
    eighth = layers // 8
    chosen = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
    return Q6_K if chosen and kind == Q4_K else kind


def llama(folder, layers, hidden_size, ffn_size, heads, *, kind=Q4_K, tied=False):
    head, vocab_size = hidden_size // heads, 128256
    tensors = (
        embeddings_and_output(hidden_size, vocab_size, q4_k_m_type(kind, 0, 8))
        if tied
        else embeddings_and_output(hidden_size, vocab_size, kind, Q6_K)
    )
    for layer in range(layers):
        layer_tensors = norms(hidden_size, "attn_norm", "ffn_norm") | attention(
            kind, hidden_size, hidden_size, 8 * head
        )
        tensors |= block(
            layer,
            layer_tensors
            | feed_forward(kind, q4_k_m_type(kind, layer, layers), hidden_size, ffn_size),
        )
    settings = base_settings(layers, hidden_size, ffn_size, heads, 8, head, 131072)
    return write(folder / "model.gguf", "llama", vocab_size, settings, tensors), None


def qwen(
    folder,
    layers,
    hidden_size,
    ffn_size,
    heads,
    kv_heads,
    values,
    *,
    tied=False,
    moe=False,
    separate_head=False,
):
    """`values` counts the value heads of a recurrent layer."""
    vocab_size, inner = 248320, 128 * values
    mixed, kind = 4096 + inner, Q8_0 if moe else Q4_K
    settings = base_settings(layers + 1, hidden_size, ffn_size, heads, kv_heads, 256, 262144)
    settings |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    settings |= {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16}
    settings |= {"ssm.time_step_rank": values, "ssm.inner_size": inner}
    settings |= {"full_attention_interval": 4, "nextn_predict_layers": 1}
    if moe:
        settings |= experts(256, 8, ffn_size) | {"expert_shared_feed_forward_length": ffn_size}
    blocks = []
    for layer in range(layers + 1):
        mixed_type = q4_k_m_type(kind, layer, layers)
        layer_tensors = norms(hidden_size, "attn_norm", "post_attention_norm")
        if layer % 4 == 3 or layer == layers:
            layer_tensors |= attention(kind, hidden_size, 256 * heads, 256 * kv_heads)
            layer_tensors |= norms(256, "attn_q_norm", "attn_k_norm") | {
                "attn_q": (kind, hidden_size, 512 * heads)
            }
        else:
            layer_tensors |= {
                "attn_qkv": (mixed_type, hidden_size, mixed),
                "attn_gate": (kind, hidden_size, inner),
            }
            layer_tensors |= {"ssm_conv1d": (F32, 4, mixed), "ssm_out": (kind, inner, hidden_size)}
            layer_tensors |= dict.fromkeys(["ssm_alpha", "ssm_beta"], (kind, hidden_size, values))
            layer_tensors |= norms(values, "ssm_dt.bias", "ssm_a") | norms(128, "ssm_norm")
        if moe:
            layer_tensors |= feed_forward(Q4_K, Q5_K, hidden_size, ffn_size, "_exps", [256])
            layer_tensors |= feed_forward(kind, kind, hidden_size, ffn_size, "_shexp")
            layer_tensors |= {
                "ffn_gate_inp": (F32, hidden_size, 256),
                "ffn_gate_inp_shexp": (F32, hidden_size),
            }
        else:
            layer_tensors |= feed_forward(kind, mixed_type, hidden_size, ffn_size)
        blocks.append(layer_tensors)
    blocks[-1] |= norms(hidden_size, "nextn.enorm", "nextn.hnorm")
    blocks[-1]["nextn.eh_proj"] = (Q8_0, 2 * hidden_size, hidden_size)

    def file(name, chosen, settings):
        tensors = (
            embeddings_and_output(hidden_size, vocab_size, Q6_K)
            if tied
            else embeddings_and_output(hidden_size, vocab_size, kind, Q6_K)
        )
        for layer in chosen:
            tensors |= block(layer, blocks[layer])
        return write(folder / name, "qwen35moe" if moe else "qwen35", vocab_size, settings, tensors)

    if not separate_head:
        return (file("model.gguf", range(layers + 1), settings),) * 2
    alone = settings | {"block_count": layers, "nextn_predict_layers": 0}
    return file("model.gguf", range(layers), alone), file("head.gguf", [layers], settings)


def gemma(folder, layers, hidden_size, ffn_size, heads, kv_heads, *, shared=0, period=6, moe=False):
    """`kv_heads` is for a window layer and for a full one. The small models have `shared` ones."""
    vocab_size, per_layer = 262144, 256 * bool(shared)

    def describe(windows, hidden_size, ffn_size):
        counts = [kv_heads[not window] for window in windows]
        settings = base_settings(
            len(windows), hidden_size, ffn_size, heads, counts, 512, 2**17 if shared else 2**18
        )
        settings |= dict.fromkeys(["attention.key_length_swa", "attention.value_length_swa"], 256)
        settings |= {"rope.dimension_count": 512, "rope.dimension_count_swa": 256}
        settings["attention.sliding_window"] = 512 if shared else 1024
        return settings | {"attention.sliding_window_pattern": windows}

    def layer_of(window, kind, hidden_size, ffn_size, own_cache):
        head = 256 if window else 512
        layer_tensors = norms(
            hidden_size, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"
        )
        layer_tensors |= attention(kind, hidden_size, head * heads, head * kv_heads[not window])
        layer_tensors |= norms(head, "attn_q_norm", "attn_k_norm") | norms(1, "layer_output_scale")
        # In the large models a full layer's keys are its values too.
        omitted = [] if window or shared else ["attn_v"]
        for name in omitted if own_cache else ["attn_k", "attn_v", "attn_k_norm"]:
            del layer_tensors[name]
        return layer_tensors | feed_forward(kind, kind, hidden_size, ffn_size)

    windows = [(layer + 1) % period > 0 for layer in range(layers)]
    # E2B doubles the feed-forward width of the layers that share a cache.
    widths = [ffn_size * (2 if period == 5 and n >= layers - shared else 1) for n in range(layers)]
    settings = describe(windows, hidden_size, widths) | (experts(128, 8, 704) if moe else {})
    settings["attention.shared_kv_layers"] = shared
    settings["embedding_length_per_layer_input"] = per_layer
    tensors = embeddings_and_output(hidden_size, vocab_size, Q8_0) | norms(256, "rope_freqs")
    if per_layer:
        tensors["per_layer_token_embd"] = (Q4_0, per_layer * layers, vocab_size)
        tensors["per_layer_model_proj"] = (Type.F16, hidden_size, per_layer * layers)
        tensors |= norms(per_layer, "per_layer_proj_norm")
    for layer, window in enumerate(windows):
        layer_tensors = layer_of(window, Q4_0, hidden_size, widths[layer], layer < layers - shared)
        if per_layer:
            layer_tensors |= {
                "inp_gate": (Q4_0, hidden_size, per_layer),
                "proj": (Q4_0, per_layer, hidden_size),
            }
            layer_tensors |= norms(hidden_size, "post_norm")
        if moe:
            layer_tensors |= feed_forward(Q4_0, Q4_0, hidden_size, 704, "_exps", [128])
            layer_tensors |= norms(
                hidden_size, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"
            )
            layer_tensors |= {
                "ffn_gate_inp": (F32, hidden_size, 128),
                "ffn_gate_inp.scale": (F32, hidden_size),
            }
        tensors |= block(layer, layer_tensors)
    model = write(folder / "model.gguf", "gemma4", vocab_size, settings, tensors)

    small, windows = 256 if shared else 1024, [True, True, True, False]
    settings = describe(windows, small, 8 * small)
    settings |= {"nextn_predict_layers": 4, "embedding_length_out": hidden_size}
    tensors = embeddings_and_output(small, vocab_size, Q8_0) | norms(256, "rope_freqs")
    tensors["nextn.pre_projection"] = (Q8_0, 2 * hidden_size, small)
    tensors["nextn.post_projection"] = (Q8_0, small, hidden_size)
    for layer, window in enumerate(windows):
        tensors |= block(layer, layer_of(window, Q8_0, small, 8 * small, False))
    return model, write(folder / "head.gguf", "gemma4-assistant", vocab_size, settings, tensors)


def gpt_oss(folder, layers, count):
    hidden_size, vocab_size = 2880, 201088
    settings = base_settings(layers, hidden_size, hidden_size, 64, 8, 64, 131072) | experts(
        count, 4, hidden_size
    )
    settings["attention.sliding_window"] = 128
    tensors = embeddings_and_output(hidden_size, vocab_size, Q8_0, Q8_0)
    layer_tensors = norms(hidden_size, "attn_norm", "post_attention_norm", "attn_output.bias")
    layer_tensors |= attention(Q8_0, hidden_size, 4096, 512) | norms(64, "attn_sinks")
    layer_tensors |= feed_forward(
        Type.MXFP4, Type.MXFP4, hidden_size, hidden_size, "_exps", [count]
    )
    layer_tensors |= {
        f"ffn_{name}_exps.bias": (F32, hidden_size, count) for name in ("gate", "up", "down")
    }
    layer_tensors |= {"ffn_gate_inp": (F32, hidden_size, count), "ffn_gate_inp.bias": (F32, count)}
    for layer in range(layers):
        tensors |= block(layer, layer_tensors)
    model = write(folder / "model.gguf", "gpt-oss", vocab_size, settings, tensors)

    settings = base_settings(1, hidden_size, 16384, 64, 8, 64, 131072)
    settings |= {"target_layers": [2, layers // 2, layers - 3], "target_hidden_size": hidden_size}
    layer_tensors = norms(hidden_size, "attn_norm", "attn_norm_2", "ffn_norm")
    layer_tensors |= attention(Q8_0, 2 * hidden_size, 4096, 512) | {
        "attn_output": (Q8_0, 4096, hidden_size)
    }
    tensors = embeddings_and_output(hidden_size, vocab_size, Q8_0) | {
        "fc": (Q8_0, 3 * hidden_size, hidden_size)
    }
    tensors |= block(0, layer_tensors | feed_forward(Q8_0, Q8_0, hidden_size, 16384))
    return model, write(folder / "head.gguf", "eagle3", vocab_size, settings, tensors)


def _shape(family, *dimensions, **features):
    return lambda folder: family(folder, *dimensions, **features)


# Each writes a model into a folder, and returns its path and that of the file with its draft head.
SHAPES = {
    "qwen3.5:0.8b": _shape(qwen, 24, 1024, 3584, 8, 2, 16, tied=True),
    "qwen3.5:4b": _shape(qwen, 32, 2560, 9216, 16, 4, 32, tied=True),
    "qwen3.5:9b": _shape(qwen, 32, 4096, 12288, 16, 4, 32),
    "qwen3.8:27b": _shape(qwen, 64, 5120, 17408, 24, 4, 48, separate_head=True),
    "qwen3.6:35b": _shape(qwen, 40, 2048, 512, 16, 2, 32, moe=True),
    "gemma4:e2b": _shape(gemma, 35, 1536, 6144, 8, (1, 1), shared=20, period=5),
    "gemma4:e4b": _shape(gemma, 42, 2560, 10240, 8, (2, 2), shared=18),
    "gemma4:12b": _shape(gemma, 48, 3840, 15360, 16, (8, 1)),
    "gemma4:26b": _shape(gemma, 30, 2816, 2112, 16, (8, 2), moe=True),
    "gemma4:31b": _shape(gemma, 60, 5376, 21504, 32, (16, 4)),
    "gpt-oss:20b": _shape(gpt_oss, 24, 32),
    "gpt-oss:120b": _shape(gpt_oss, 36, 128),
    "llama3.2:1b": _shape(llama, 16, 2048, 8192, 32, kind=Q8_0, tied=True),
    "llama3.2:3b": _shape(llama, 28, 3072, 8192, 24, tied=True),
    "llama3.1:8b": _shape(llama, 32, 4096, 14336, 32),
    "llama3.3:70b": _shape(llama, 80, 8192, 28672, 64),
}
