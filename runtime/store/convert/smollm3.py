"""Converts SmolLM3: a llama model in which every fourth layer has no rotary embedding."""

from typing import Any

from fireside.runtime.store.convert.llama import language_model
from fireside.runtime.store.convert.source import Checkpoint, expect
from fireside.runtime.store.convert.tensors import TensorPool
from fireside.runtime.store.convert.writer import GgufSpec

# llama.cpp has this built in, and reads no key for it.
NO_ROPE_INTERVAL = 4


def convert(source: Checkpoint, config: dict[str, Any], tensors: TensorPool) -> list[GgufSpec]:
    layers = range(1, config["num_hidden_layers"] + 1)
    uses_rope = [n % NO_ROPE_INTERVAL != 0 for n in layers]
    expect(config, no_rope_layer_interval=NO_ROPE_INTERVAL, no_rope_layers=uses_rope)
    expect(config, use_sliding_window=False, rope_scaling=None)
    # Configs leave out the values that are Transformers' defaults.
    config = {"tie_word_embeddings": True, "rope_theta": 2e6} | config
    return [language_model(source, config, tensors, architecture="smollm3")]
