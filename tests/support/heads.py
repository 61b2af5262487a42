"""Tiny models that count, with draft heads of each kind that are right as often as a test wants.

The model mostly predicts the byte after its last one, in a cycle of the 128 ASCII bytes. Its random
layers add enough to that for a wrong state to show in the logits. A head ignores its input token:
it works out the next from the hidden row alone, so it is right only if it is given the right row.
"""

import numpy as np

from tests.support import random_models
from tests.support.random_models import LAYERS, TOKENS, WIDTH, describe, layer_shapes, noise, write

FIRST_BYTE = 6
TARGETS = {"mtp": "qwen35", "mtp beside": "qwen35", "assistant": "gemma4", "eagle3": "llama"}
EYE = np.eye(WIDTH)
# The weights that scale what a layer adds to the residual stream.
OUTPUT_WEIGHTS = ("attn_output", "ssm_out", "ffn_down")
GEMMA_OUTPUT_WEIGHTS = ("post_attention_norm", "post_ffw_norm")


def counting_model(folder, kind, right="always"):
    """Write a model and its head, and return their paths, which for `mtp` are the same."""
    architecture = TARGETS[kind]
    gemma = architecture == "gemma4"
    tensors = noise(random_models.shapes(architecture))
    _scale_down(tensors, GEMMA_OUTPUT_WEIGHTS if gemma else OUTPUT_WEIGHTS)
    byte_values = np.arange(TOKENS) - FIRST_BYTE
    # Gemma scales its embeddings up itself.
    tensors["token_embd"] = EYE[byte_values % WIDTH] * (1 if gemma else WIDTH**0.5)
    is_ascii = (byte_values >= 0) & (byte_values < WIDTH)
    tensors["output"] = np.where(is_ascii[:, None], EYE[(byte_values - 1) % WIDTH], 0)

    columns = np.arange(WIDTH)
    is_wrong = {"always": False, "sometimes": columns % 4 == 0, "never": True}[right]
    shift = EYE[:, (columns + np.where(is_wrong, 8, 1)) % WIDTH]
    model, head = folder / "model.gguf", folder / "head.gguf"
    if kind == "mtp":
        write(_mtp_writer(model), tensors | _mtp(shift))
        return model, model
    write(describe(model, architecture), tensors)
    shared = {name: tensors[name] for name in ("token_embd", "output", "output_norm")}
    if kind == "mtp beside":
        write(_mtp_writer(head), shared | _mtp(shift))
    elif kind == "assistant":
        _assistant(head, shift, tensors["output"])
    else:
        _eagle3(head, shift)
    return model, head


def _scale_down(tensors, outputs):
    for name in tensors:
        if name.endswith(outputs):
            tensors[name] *= 0.2


def _block(index, shapes, shift, outputs=OUTPUT_WEIGHTS):
    """A layer with random attention, whose feed-forward part permutes its input by `shift`."""
    tensors = noise(shapes)
    _scale_down(tensors, outputs)
    width = shapes["attn_norm"][0]
    tensors |= dict.fromkeys(["ffn_gate", "ffn_up"], np.eye(WIDTH, width))
    tensors["ffn_down"] = np.eye(width, WIDTH) @ shift
    return {f"blk.{index}.{name}": values for name, values in tensors.items()}


def _mtp_writer(path):
    writer = describe(path, "qwen35", layers=LAYERS + 1)
    writer.add_nextn_predict_layers(1)
    return writer


def _mtp(shift):
    own = {"eh_proj": np.hstack([0 * EYE, EYE]), "enorm": np.ones(WIDTH), "hnorm": np.ones(WIDTH)}
    own = {f"blk.{LAYERS}.nextn.{name}": values for name, values in own.items()}
    return own | _block(LAYERS, layer_shapes("qwen35", 1), shift)


def _assistant(path, shift, output):
    # llama.cpp wants a width that differs from the model's.
    width = WIDTH + 32
    writer = describe(path, "gemma4-assistant", layers=2, width=width)
    writer.add_nextn_predict_layers(2)
    writer.add_embedding_length_out(WIDTH)
    widen = np.eye(width, WIDTH)
    tensors = {"token_embd": output @ widen.T, "output_norm": np.ones(width)}
    tensors["nextn.pre_projection"] = widen @ np.hstack([0 * EYE, EYE])
    tensors["nextn.post_projection"] = widen.T
    tensors["rope_freqs"] = np.ones(random_models.HEAD // 2)
    shapes = dict.fromkeys(["attn_norm", "ffn_norm", *GEMMA_OUTPUT_WEIGHTS], (width,))
    shapes |= {"attn_q": (WIDTH, width), "attn_output": (width, WIDTH)}
    shapes["attn_q_norm"] = (random_models.HEAD,)
    for layer in range(2):
        tensors |= _block(layer, shapes, shift, GEMMA_OUTPUT_WEIGHTS)
        tensors[f"blk.{layer}.layer_output_scale"] = np.ones(1)
    tensors["blk.1.post_ffw_norm"] *= 50
    write(writer, tensors)


def _eagle3(path, shift):
    writer = describe(path, "eagle3", layers=1)
    writer.add_array("eagle3.target_layers", [1, 2, 3])
    writer.add_uint32("eagle3.target_hidden_size", WIDTH)
    writer.add_bool("eagle3.norm_before_residual", True)
    shapes = layer_shapes("llama", 0) | {"attn_norm_2": (WIDTH,)}
    shapes |= dict.fromkeys(["attn_q", "attn_k", "attn_v"], (WIDTH, 2 * WIDTH))
    tensors = {"fc": np.hstack([EYE] * 3) / 3, "output_norm": np.ones(WIDTH)}
    write(writer, tensors | _block(0, shapes, shift))
