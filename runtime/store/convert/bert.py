"""Converts the BERT architecture: a sentence-transformers embedding model, or a cross-encoder."""

from typing import Any

from gguf import PoolingType
from msgspec import structs

from fireside.runtime.store.convert.naming import Tensors
from fireside.runtime.store.convert.source import Original, expect, require
from fireside.runtime.store.convert.vocabulary import word_pieces
from fireside.runtime.store.convert.writer import Output, Tensor

LAYER = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
POOLING = {"mean": PoolingType.MEAN, "mean_tokens": PoolingType.MEAN}
POOLING |= {"cls": PoolingType.CLS, "cls_token": PoolingType.CLS}


def convert(source: Original, config: dict[str, Any], tensors: Tensors) -> list[Output]:
    expect(config, hidden_act="gelu", position_embedding_type="absolute", is_decoder=False)
    is_reranker = "BertForSequenceClassification" in config.get("architectures", [])
    pooling = PoolingType.RANK if is_reranker else _pooling(source)
    tensors.strip("bert.")
    words = tensors.take("embeddings.word_embeddings.weight")
    named = {
        "token_embd.weight": words,
        "token_types.weight": tensors.take("embeddings.token_type_embeddings.weight", exact=True),
        "position_embd.weight": tensors.take("embeddings.position_embeddings.weight", exact=True),
        **tensors.with_bias("token_embd_norm", "embeddings.LayerNorm"),
    }
    for n in range(config["num_hidden_layers"]):
        for ours, theirs in LAYER.items():
            named |= tensors.with_bias(f"blk.{n}.{ours}", f"encoder.layer.{n}.{theirs}")
    if is_reranker:
        named |= _classifier(tensors)
    tensors.drop("pooler.", "position_ids")

    shape = {
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": config["num_hidden_layers"],
        "attention.head_count": config["num_attention_heads"],
        "attention.layer_norm_epsilon": float(config["layer_norm_eps"]),
        "attention.causal": False,
        "pooling_type": int(pooling),
    }
    metadata = {f"bert.{key}": value for key, value in shape.items()}
    metadata |= word_pieces(source, words.shape[0], config["type_vocab_size"])
    return [Output("model.gguf", "bert", metadata, named)]


def _classifier(tensors: Tensors) -> dict[str, Tensor]:
    head = tensors.with_bias("cls", "pooler.dense") | tensors.with_bias("cls.output", "classifier")
    labels = head["cls.output.weight"].shape[0]
    require(labels == 1, f"it is a classifier with {labels} labels, and a reranker gives one score")
    return {name: structs.replace(tensor, exact=True) for name, tensor in head.items()}


def _pooling(source: Original) -> PoolingType:
    modules = {each["type"].rpartition(".")[2]: each for each in source.json("modules.json")}
    require("Pooling" in modules, "it is not a sentence-transformers model or a cross-encoder")
    extra = set(modules) - {"Transformer", "Pooling", "Normalize"}
    require(not extra, f"it has a {', '.join(extra)} module")
    settings = source.json(f"{modules['Pooling']['path']}/config.json")
    switches = [key for key, on in settings.items() if key.startswith("pooling_mode_") and on]
    mode = settings.get("pooling_mode") or "+".join(switches).removeprefix("pooling_mode_")
    require(mode in POOLING, f"it pools by {mode}")
    return POOLING[mode]
