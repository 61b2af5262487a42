"""The models that are raced: real ones by name, and tiny random ones that cost next to nothing."""

from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase

import numpy as np
from gguf import GGUFWriter, TokenType

from fireside.cli.models import ensure
from fireside.runtime.store.library import find

WIDTH = 32
TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"


def locate(name: str) -> Path:
    """The file of a model, pulled if need be."""
    return find(ensure(name)).path


def tiny_model(folder: Path, size: int) -> Path:
    """One narrow layer of noise, with `size` tokens. It says random words and never ends."""
    path = folder / f"random-{size}-tokens.gguf"
    marks = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    marks |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    spellings = (word for length in count(1) for word in product(ascii_lowercase, repeat=length))
    words = ["▁", *("▁" + "".join(word) for word in islice(spellings, size - len(marks) - 1))]

    writer = GGUFWriter(path, "llama")
    writer.add_context_length(32768)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*marks, *words])
    writer.add_token_types([*marks.values(), *[TokenType.NORMAL] * len(words)])
    writer.add_token_scores([0.0] * size)
    writer.add_chat_template(TEMPLATE)
    for name, tensor in _tensors(size, silent=len(marks)).items():
        writer.add_tensor(f"{name}.weight", tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _tensors(size: int, silent: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    tensors = {name: random.normal(0, 0.1, (size, WIDTH)) for name in ["token_embd", "output"]}
    # A logit of zero is never among the likeliest, so the end token and raw bytes are never said.
    tensors["output"][:silent] = 0
    for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]:
        tensors[f"blk.0.{name}"] = random.normal(0, 0.1, (WIDTH, WIDTH))
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]:
        tensors[name] = np.ones(WIDTH)
    return tensors
