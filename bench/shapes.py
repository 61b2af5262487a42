"""Models of real shapes with made-up weights, which cost what the real ones do and say nonsense."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase
from zlib import crc32

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFWriter, TokenType
from gguf import GGMLQuantizationType as Quant

from fireside.runtime.llama.graph import quantize_rows

# A prompt ends with its last word, from which a model that follows words goes on.
TEMPLATE = "{% for message in messages %}\n {{ message.content }}{% endfor %}"
MARKS = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
MARKS |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}

# Each tensor's dimensions, in NumPy's order, and its type.
Tensors = dict[str, tuple[tuple[int, ...], Quant]]


@dataclass(frozen=True)
class ModelShape:
    architecture: str
    # GGUF's keys, without the architecture's name.
    settings: dict[str, int | float | list[int]]
    tensors: Tensors

    def write(self, path: Path, values: Mapping[str, np.ndarray] | None = None) -> Path:
        """Weights are noise, but for those in `values`. The model says random words for ever."""
        writer = GGUFWriter(path, self.architecture)
        adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
        for key, value in self.settings.items():
            adders[type(value)](f"{self.architecture}.{key}", value)
        _add_vocabulary(writer, self.tensors["token_embd.weight"][0][0])
        output = "output.weight" if "output.weight" in self.tensors else "token_embd.weight"
        for name, (dimensions, quant) in self.tensors.items():
            if values and name in values:
                data = _quantised_rows(values[name], quant)
            else:
                data = _made_up(name, dimensions, quant)
            if name == output:
                # A logit of zero is never among the likeliest: no end token, and no raw bytes.
                data[: len(MARKS)] = 0
            writer.add_tensor(name, data, raw_dtype=quant)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def tiny(vocabulary: int, width: int = 32) -> ModelShape:
    """One narrow layer, which costs next to nothing."""
    names = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    layer = dict.fromkeys(names, ((width, width), Quant.F32)) | _norms(width, "attn", "ffn")
    ends = dict.fromkeys(["token_embd", "output"], ((vocabulary, width), Quant.F32))
    tensors = _named(ends | _norms(width, "output"), [layer])
    return ModelShape("llama", _settings(1, width, width, heads=1, kv_heads=1), tensors)


def experts(layers: int = 32, vocabulary: int = 49155) -> ModelShape:
    """Granite 3.1 3B-A800M as Q4_K_M: each token uses 8 of a layer's 40 experts."""
    width, hidden, total = 1536, 512, 40
    settings = _settings(layers, width, hidden, heads=24, kv_heads=8)
    settings |= {"expert_count": total, "expert_used_count": 8, "logit_scale": 1.0}
    blocks = [
        _norms(width, "attn", "ffn")
        | {
            "attn_q": ((width, width), Quant.Q4_K),
            "attn_k": ((512, width), Quant.Q4_K),
            "attn_v": ((512, width), finer),
            "attn_output": ((width, width), Quant.Q4_K),
            "ffn_gate_inp": ((total, width), Quant.F32),
            "ffn_gate_exps": ((total, hidden, width), Quant.Q4_K),
            "ffn_up_exps": ((total, hidden, width), Quant.Q4_K),
            "ffn_down_exps": ((total, width, hidden), finer),
        }
        for finer in _finer(layers)
    ]
    return ModelShape("granitemoe", settings, _named(_tied(vocabulary, width), blocks))


def hybrid(
    layers: int = 24,
    vocabulary: int = 248320,
    width: int = 1024,
    hidden: int = 3584,
    heads: int = 8,
    draft_head: bool = False,
) -> ModelShape:
    """Qwen3.5 as Q4_K_M, by default 0.8B: three layers of gated delta net to one of attention."""
    head, kv_heads, state, key_heads, value_heads = 256, heads // 4, 128, 16, 2 * heads
    inner = state * value_heads
    mixed = inner + 2 * state * key_heads
    settings = _settings(layers + draft_head, width, hidden, heads, kv_heads)
    settings |= {"attention.key_length": head, "attention.value_length": head}
    settings |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    settings |= {"ssm.conv_kernel": 4, "ssm.state_size": state, "ssm.inner_size": inner}
    settings |= {"ssm.group_count": key_heads, "ssm.time_step_rank": value_heads}
    settings |= {"full_attention_interval": 4, "nextn_predict_layers": int(draft_head)}
    blocks = []
    for number, finer in enumerate(_finer(layers + draft_head), start=1):
        block = _norms(width, "attn", "post_attention")
        block |= dict.fromkeys(["ffn_gate", "ffn_up"], ((hidden, width), Quant.Q4_K))
        block["ffn_down"] = ((width, hidden), finer)
        if number % 4 and number <= layers:
            block |= _norms(state, "ssm") | {
                "attn_qkv": ((mixed, width), finer),
                "attn_gate": ((inner, width), Quant.Q4_K),
                "ssm_conv1d": ((mixed, 4), Quant.F32),
                "ssm_dt.bias": ((value_heads,), Quant.F32),
                "ssm_a": ((value_heads,), Quant.F32),
                "ssm_alpha": ((value_heads, width), Quant.Q4_K),
                "ssm_beta": ((value_heads, width), Quant.Q4_K),
                "ssm_out": ((width, inner), Quant.Q4_K),
            }
        else:
            block |= _norms(head, "attn_q", "attn_k") | {
                # Each query comes with a gate.
                "attn_q": ((2 * heads * head, width), Quant.Q4_K),
                "attn_k": ((kv_heads * head, width), Quant.Q4_K),
                "attn_v": ((kv_heads * head, width), finer),
                "attn_output": ((width, heads * head), Quant.Q4_K),
            }
        if number > layers:
            block |= dict.fromkeys(["nextn.enorm", "nextn.hnorm"], ((width,), Quant.F32))
            block["nextn.eh_proj"] = ((width, 2 * width), Quant.Q8_0)
        blocks.append(block)
    return ModelShape("qwen35", settings, _named(_tied(vocabulary, width), blocks))


def windowed(layers: int = 26, vocabulary: int = 262144) -> ModelShape:
    """Gemma 3 1B as Q4_K_M: five layers that see 512 tokens to one that sees all."""
    width, hidden, head = 1152, 6912, 256
    settings = _settings(layers, width, hidden, heads=4, kv_heads=1)
    settings |= {"attention.key_length": head, "attention.value_length": head}
    settings["attention.sliding_window"] = 512
    # K-quants need rows of a multiple of 256, so llama.cpp gives the others older quants.
    blocks = [
        _norms(width, "attn", "post_attention", "ffn", "post_ffw")
        | _norms(head, "attn_q", "attn_k")
        | dict.fromkeys(["ffn_gate", "ffn_up"], ((hidden, width), Quant.Q5_0))
        | {
            "attn_q": ((4 * head, width), Quant.Q5_0),
            "attn_k": ((head, width), Quant.Q5_0),
            "attn_v": ((head, width), Quant.Q8_0 if finer == Quant.Q6_K else Quant.Q5_0),
            "attn_output": ((width, 4 * head), Quant.Q4_K),
            "ffn_down": ((width, hidden), finer),
        }
        for finer in _finer(layers)
    ]
    return ModelShape("gemma3", settings, _named(_tied(vocabulary, width, Quant.Q8_0), blocks))


def _settings(
    layers: int, width: int, hidden: int, heads: int, kv_heads: int
) -> dict[str, int | float | list[int]]:
    return {
        "context_length": 32768,
        "block_count": layers,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }


def _finer(layers: int) -> list[Quant]:
    """Q4_K_M gives some matrices six bits in the first and last eighth, and every third between."""
    first, last = layers // 8, 7 * layers // 8
    return [
        Quant.Q4_K if first <= layer < last and (layer - first) % 3 != 2 else Quant.Q6_K
        for layer in range(layers)
    ]


def _norms(size: int, *names: str) -> Tensors:
    return {f"{name}_norm": ((size,), Quant.F32) for name in names}


def _tied(vocabulary: int, width: int, quant: Quant = Quant.Q6_K) -> Tensors:
    return {"token_embd": ((vocabulary, width), quant)} | _norms(width, "output")


def _named(ends: Tensors, blocks: list[Tensors]) -> Tensors:
    tensors = dict(ends)
    for number, block in enumerate(blocks):
        tensors |= {f"blk.{number}.{name}": tensor for name, tensor in block.items()}
    return {
        name if name.endswith(("bias", "ssm_a")) else f"{name}.weight": tensor
        for name, tensor in tensors.items()
    }


def _made_up(name: str, dimensions: tuple[int, ...], quant: Quant) -> np.ndarray:
    """The tensor's bytes, row by row."""
    *rows, width = dimensions
    random = np.random.default_rng(crc32(name.encode()))
    if name == "output_norm.weight":
        # With equal signs, an output that is tied to the embeddings would repeat its input.
        signs = random.permutation(np.resize([-1, 1], width))
        return (signs / math.sqrt(width)).astype(np.float32).view(np.uint8)
    if "norm" in name or name.endswith("ssm_a"):
        # A state decays slowly.
        return np.full(width, 1 if "norm" in name else -0.01, np.float32).view(np.uint8)
    # Layers add little to their input. If they drowned it, all tokens would pick the same experts.
    quiet = any(part in name for part in ("attn_output", "ssm_out", "ffn_down"))
    spread = (0.1 if quiet else 1) / math.sqrt(width) if name.startswith("blk.") else 1.0
    blocks = _blocks(quant, spread)
    picks = random.integers(0, len(blocks), (*rows, width // GGML_QUANT_SIZES[quant][0]))
    return blocks[picks].reshape(*rows, -1)


def _quantised_rows(values: np.ndarray, quant: Quant) -> np.ndarray:
    """In slices, since a vocabulary's matrix takes gigabytes as floats."""
    slices = np.array_split(values, 1 + values.size // 2**24)
    return np.concatenate(
        [quantize_rows(np.ascontiguousarray(s, np.float32), int(quant)) for s in slices]
    )


@cache
def _blocks(quant: Quant, spread: float) -> np.ndarray:
    """Quantised noise. Drawing on a few blocks makes gigabytes in seconds."""
    noise = np.random.default_rng(0).normal(0, spread, (1024, GGML_QUANT_SIZES[quant][0]))
    return quantize_rows(noise.astype(np.float32), int(quant))


def words(size: int) -> list[str]:
    """The tokens that follow the marks in a vocabulary of this size. Each starts with a space."""
    spellings = (word for length in count(1) for word in product(ascii_lowercase, repeat=length))
    return ["▁", *("▁" + "".join(word) for word in islice(spellings, size - len(MARKS) - 1))]


def _add_vocabulary(writer: GGUFWriter, size: int) -> None:
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*MARKS, *words(size)])
    writer.add_token_types([*MARKS.values(), *[TokenType.NORMAL] * (size - len(MARKS))])
    writer.add_token_scores([0.0] * size)
    writer.add_chat_template(TEMPLATE)
