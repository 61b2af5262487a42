"""The quants that llama.cpp makes, and roughly which type it gives each tensor.

This serves only to estimate a file's size. Quants that need an importance matrix are left out.
"""

from typing import NamedTuple

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type


class QuantMix(NamedTuple):
    base: Type
    # The `sensitive` tensors get the `finer` type in one of every `layer_interval` layers.
    sensitive: tuple[str, ...] = ()
    finer: Type = Type.Q6_K
    layer_interval: int = 1


_V_DOWN = ("attn_v", "ffn_down")
QUANT_MIXES = {
    "Q2_K": QuantMix(Type.Q2_K, (*_V_DOWN, "attn_output"), Type.Q3_K),
    "Q3_K_S": QuantMix(Type.Q3_K),
    "Q3_K_M": QuantMix(Type.Q3_K, (*_V_DOWN, "attn_output"), Type.Q4_K),
    "Q3_K_L": QuantMix(Type.Q3_K, (*_V_DOWN, "attn_output"), Type.Q5_K),
    "IQ4_XS": QuantMix(Type.IQ4_XS, _V_DOWN, Type.Q5_K, 8),
    "Q4_0": QuantMix(Type.Q4_0),
    "Q4_K_S": QuantMix(Type.Q4_K, _V_DOWN, Type.Q5_K, 8),
    "Q4_K_M": QuantMix(Type.Q4_K, _V_DOWN, Type.Q6_K, 2),
    "Q5_K_S": QuantMix(Type.Q5_K),
    "Q5_K_M": QuantMix(Type.Q5_K, _V_DOWN, Type.Q6_K, 2),
    "Q6_K": QuantMix(Type.Q6_K),
}
# For a tensor whose rows are not a multiple of the block size, 256.
FALLBACK_TYPES = {
    Type.Q2_K: Type.Q4_0,
    Type.Q3_K: Type.Q4_0,
    Type.IQ4_XS: Type.IQ4_NL,
    Type.Q4_K: Type.Q5_0,
    Type.Q5_K: Type.Q5_1,
    Type.Q6_K: Type.Q8_0,
}


def estimate_type(name: str, columns: int, quant: str, is_output: bool) -> Type:
    mix = QUANT_MIXES[quant]
    kind = Type.Q6_K if is_output else mix.base
    match name.split("."):
        case ["blk", layer, role, _] if role.startswith(mix.sensitive):
            kind = mix.base if int(layer) % mix.layer_interval else mix.finer
    block, _ = GGML_QUANT_SIZES[kind]
    return FALLBACK_TYPES[kind] if columns % block else kind
