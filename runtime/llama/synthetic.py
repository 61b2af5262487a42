"""The metadata of the made-up llama models that test and time a device."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from gguf import GGUFWriter

VOCAB_SIZE = 256


class Shape(NamedTuple):
    num_layers: int
    hidden_size: int
    ffn_size: int
    num_heads: int
    num_kv_heads: int


def open_writer(path: Path, shape: Shape) -> "GGUFWriter":
    """Return a writer that has all of a model's metadata, but no tensors."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(VOCAB_SIZE)
    writer.add_context_length(256)
    writer.add_block_count(shape.num_layers)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_feed_forward_length(shape.ffn_size)
    writer.add_head_count(shape.num_heads)
    writer.add_head_count_kv(shape.num_kv_heads)
    writer.add_layer_norm_rms_eps(1e-6)
    return writer
