"""Converts the BERT architecture: a sentence-transformers embedding model, or a cross-encoder."""

from gguf import PoolingType
from msgspec import structs

from fireside.runtime.store.convert.source import Checkpoint, Tensor, expect, require
from fireside.runtime.store.convert.vocabulary import wordpiece_metadata
from fireside.runtime.store.convert.writer import GgufSpec

LAYER_TENSORS = {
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


def convert(source: Checkpoint) -> list[GgufSpec]:
    config = source.config
    expect(config, hidden_act="gelu", position_embedding_type="absolute", is_decoder=False)
    is_reranker = "BertForSequenceClassification" in config.get("architectures", [])
    pooling = PoolingType.RANK if is_reranker else _pooling(source)
    # A model with a task head keeps its base model under this prefix.
    source.unused = {name.removeprefix("bert."): tensor for name, tensor in source.unused.items()}
    token_embeddings = source.take("embeddings.word_embeddings.weight")
    token_types = source.take("embeddings.token_type_embeddings.weight", keep_f32=True)
    positions = source.take("embeddings.position_embeddings.weight", keep_f32=True)
    gguf_tensors = {
        "token_embd.weight": token_embeddings,
        "token_types.weight": token_types,
        "position_embd.weight": positions,
        **source.take_with_bias("token_embd_norm", "embeddings.LayerNorm"),
    }
    for n in range(config["num_hidden_layers"]):
        for gguf_name, hf_name in LAYER_TENSORS.items():
            gguf_tensors |= source.take_with_bias(
                f"blk.{n}.{gguf_name}", f"encoder.layer.{n}.{hf_name}"
            )
    if is_reranker:
        gguf_tensors |= _classifier(source)
    source.drop("pooler.", "position_ids")

    hparams = {
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": config["num_hidden_layers"],
        "attention.head_count": config["num_attention_heads"],
        "attention.layer_norm_epsilon": float(config["layer_norm_eps"]),
        "attention.causal": False,
        "pooling_type": int(pooling),
    }
    metadata = {f"bert.{key}": value for key, value in hparams.items()}
    metadata |= wordpiece_metadata(source, token_embeddings.shape[0], config["type_vocab_size"])
    return [GgufSpec("model.gguf", "bert", metadata, gguf_tensors)]


def _classifier(source: Checkpoint) -> dict[str, Tensor]:
    head = source.take_with_bias("cls", "pooler.dense")
    head |= source.take_with_bias("cls.output", "classifier")
    labels = head["cls.output.weight"].shape[0]
    require(labels == 1, f"it is a classifier with {labels} labels, and a reranker gives one score")
    return {name: structs.replace(tensor, keep_f32=True) for name, tensor in head.items()}


def _pooling(source: Checkpoint) -> PoolingType:
    modules = {each["type"].rpartition(".")[2]: each for each in source.json("modules.json")}
    require("Pooling" in modules, "it is not a sentence-transformers model or a cross-encoder")
    extra = set(modules) - {"Transformer", "Pooling", "Normalize"}
    require(not extra, f"it has a {', '.join(extra)} module")
    settings = source.json(f"{modules['Pooling']['path']}/config.json")
    switches = [key for key, on in settings.items() if key.startswith("pooling_mode_") and on]
    mode = settings.get("pooling_mode") or "+".join(switches).removeprefix("pooling_mode_")
    require(mode in POOLING, f"it pools by {mode}")
    return POOLING[mode]
