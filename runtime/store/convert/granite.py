"""Converts Granite 3: a llama model with four scale factors, dense or with experts."""

from typing import Any

from msgspec import structs

from fireside.runtime.store.convert import llama
from fireside.runtime.store.convert.source import Checkpoint, require
from fireside.runtime.store.convert.tensors import TensorPool
from fireside.runtime.store.convert.writer import GgufSpec, OutputTensor

SCALES = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def convert(source: Checkpoint, config: dict[str, Any], tensors: TensorPool) -> list[GgufSpec]:
    model = llama.language_model(source, config, tensors, architecture="granite")
    return [_with_scales(model, config)]


def convert_moe(source: Checkpoint, config: dict[str, Any], tensors: TensorPool) -> list[GgufSpec]:
    model = llama.language_model(
        source, config, tensors, architecture="granitemoe", feed_forward=_experts
    )
    model.metadata["granitemoe.expert_count"] = config["num_local_experts"]
    model.metadata["granitemoe.expert_used_count"] = config["num_experts_per_tok"]
    return [_with_scales(model, config)]


def _with_scales(model: GgufSpec, config: dict[str, Any]) -> GgufSpec:
    for gguf_name, hf_name in SCALES.items():
        model.metadata[f"{model.architecture}.{gguf_name}"] = float(config.get(hf_name, 1))
    return model


def _experts(tensors: TensorPool, layer: str) -> dict[str, OutputTensor]:
    prefix = f"{layer}.block_sparse_moe"
    # Each expert's gate and up projections are stored as one matrix, the gate's rows first.
    fused = tensors.take(f"{prefix}.input_linear.weight")
    require(len(fused.shape) == 3 and fused.shape[1] % 2 == 0, "its experts have an unusual shape")
    return {
        "ffn_gate_inp": tensors.take(f"{prefix}.router.layer.weight", keep_f32=True),
        "ffn_gate_exps": structs.replace(fused, half=0),
        "ffn_up_exps": structs.replace(fused, half=1),
        "ffn_down_exps": tensors.take(f"{prefix}.output_linear.weight"),
    }
