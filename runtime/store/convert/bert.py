"""Converts a sentence-transformers model of the BERT architecture."""

from typing import Any

from gguf import PoolingType

from fireside.runtime.store.convert.naming import Tensors
from fireside.runtime.store.convert.source import Source, expect, require
from fireside.runtime.store.convert.vocabulary import word_pieces
from fireside.runtime.store.convert.writer import Output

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


def convert(source: Source, config: dict[str, Any], tensors: Tensors) -> list[Output]:
    expect(config, hidden_act="gelu", position_embedding_type="absolute", is_decoder=False)
    pooling = _pooling(source)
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


def _pooling(source: Source) -> PoolingType:
    modules = {each["type"].rpartition(".")[2]: each for each in source.json("modules.json")}
    require("Pooling" in modules, "it is not a sentence-transformers embedding model")
    extra = set(modules) - {"Transformer", "Pooling", "Normalize"}
    require(not extra, f"it has a {', '.join(extra)} module")
    settings = source.json(f"{modules['Pooling']['path']}/config.json")
    switches = [key for key, on in settings.items() if key.startswith("pooling_mode_") and on]
    mode = settings.get("pooling_mode") or "+".join(switches).removeprefix("pooling_mode_")
    require(mode in POOLING, f"it pools by {mode}")
    return POOLING[mode]
