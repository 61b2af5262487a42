"""llama.cpp's logits for converted models, against a forward pass over the original weights."""

import llama_cpp
import numpy as np
import pytest

from fireside.runtime.store import library
from tests.conftest import fireside
from tests.runtime.store.convert.repositories import MOE, WIDTH, tiny_repository, tiny_weights

HEAD_KINDS = 4
COMMON = {"num_attention_heads": HEAD_KINDS, "num_hidden_layers": 4, "rope_theta": 100.0}
SCALES = {"attention_multiplier": 0.05, "embedding_multiplier": 12}
SCALES |= {"residual_multiplier": 0.22, "logits_scaling": 6}
CONFIGS = [{"model_type": "smollm3"}, {"model_type": "granite"} | SCALES, MOE | SCALES]
TOKENS = [0, 2, 1, 1, 0, 2, 2, 0]


def reference_logits(config):
    """As Transformers computes them, with its layout of the rotary embedding."""
    weights = {
        name.removeprefix("model.").removesuffix(".weight"): values.astype(float)
        for name, values in tiny_weights(config).items()
    }
    residual = config.get("residual_multiplier", 1)
    x = weights["embed_tokens"][TOKENS] * config.get("embedding_multiplier", 1)
    for n in range(config["num_hidden_layers"]):
        layer = {name.removeprefix(f"layers.{n}."): values for name, values in weights.items()}
        rotates = config["model_type"] != "smollm3" or n != 3
        x = x + residual * attention(norm(x, layer["input_layernorm"]), layer, config, rotates)
        x = x + residual * feed_forward(norm(x, layer["post_attention_layernorm"]), layer, config)
    return norm(x, weights["norm"]) @ weights["embed_tokens"].T / config.get("logits_scaling", 1)


def norm(x, weight):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * weight


def softmax(x):
    return np.exp(x - np.logaddexp.reduce(x, -1, keepdims=True))


def attention(x, layer, config, rotates):
    head = WIDTH // HEAD_KINDS
    q, k, v = (
        (x @ layer[f"self_attn.{part}_proj"].T).reshape(len(x), HEAD_KINDS, head).swapaxes(0, 1)
        for part in "qkv"
    )
    if rotates:
        angles = np.outer(range(len(x)), config["rope_theta"] ** -(np.arange(0, head, 2) / head))
        pairs = (each[..., : head // 2] + 1j * each[..., head // 2 :] for each in (q, k))
        turned = (each * np.exp(1j * angles) for each in pairs)
        q, k = (np.concatenate([each.real, each.imag], -1) for each in turned)
    scores = q @ k.swapaxes(1, 2) * config.get("attention_multiplier", head**-0.5)
    mixed = softmax(np.where(np.tri(len(x)), scores, -np.inf)) @ v
    return mixed.swapaxes(0, 1).reshape(x.shape) @ layer["self_attn.o_proj"].T


def feed_forward(x, layer, config):
    def gated(x, gate, up, down):
        return ((x @ gate.T) / (1 + np.exp(-x @ gate.T)) * (x @ up.T)) @ down.T

    if config["model_type"] != "granitemoe":
        return gated(x, *(layer[f"mlp.{part}_proj"] for part in ("gate", "up", "down")))
    scores = x @ layer["block_sparse_moe.router.layer"].T
    threshold = np.sort(scores)[:, -config["num_experts_per_tok"], None]
    shares = softmax(np.where(scores >= threshold, scores, -np.inf))
    fused, down = (layer[f"block_sparse_moe.{side}_linear"] for side in ("input", "output"))
    return sum(
        shares[:, [e]] * gated(x, *np.split(fused[e], 2), down[e]) for e in range(len(fused))
    )


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config["model_type"])
def test_a_converted_models_logits_match_a_reference_forward_pass(hub, config):
    hub.repos["a/m"] = tiny_repository(COMMON | config)
    assert fireside("pull", "a/m:F32").returncode == 0
    model = llama_cpp.Llama(
        str(library.find("a/m").path), n_ctx=64, logits_all=True, n_threads_batch=1, verbose=False
    )
    model.eval(TOKENS)
    expected = reference_logits(COMMON | config)
    assert np.abs(model.scores[: len(TOKENS)] - expected).max() < 0.02 * expected.std()
