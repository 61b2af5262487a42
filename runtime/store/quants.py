"""Quantization types: their labels in file names, and their enum values in GGUF files."""

import re

_LABEL = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?"
    r"(?:[IT]?Q\d(?:_(?:\d|[KSMLP]|X+[SL]|NL))*|B?FP?16|FP?32|MXFP4(?:_MOE)?|NVFP4|F8_E4M3)"
    r"(?![A-Z0-9])"
)

# fmt: off
# llama.h's llama_ftype.
FILE_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K",
    11: "Q3_K_S", 12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S",
    17: "Q5_K_M", 18: "Q6_K", 19: "IQ2_XXS", 20: "IQ2_XS", 21: "Q2_K_S", 22: "IQ3_XS",
    23: "IQ3_XXS", 24: "IQ1_S", 25: "IQ4_NL", 26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S", 29: "IQ2_M",
    30: "IQ4_XS", 31: "IQ1_M", 32: "BF16", 36: "TQ1_0", 37: "TQ2_0", 38: "MXFP4_MOE", 39: "NVFP4",
    40: "Q1_0", 41: "Q2_0", 42: "F8_E4M3",
}
# Weights and bytes in one block, by ggml.h's ggml_type. The gguf package has this table too, but
# importing it loads NumPy.
BLOCK_SIZES = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34),
    9: (32, 36), 10: (256, 84), 11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210),
    15: (256, 292), 16: (256, 66), 17: (256, 74), 18: (256, 98), 19: (256, 50), 20: (32, 18),
    21: (256, 110), 22: (256, 82), 23: (256, 136), 24: (1, 1), 25: (1, 2), 26: (1, 4), 27: (1, 8),
    28: (1, 8), 29: (256, 56), 30: (1, 2), 34: (256, 54), 35: (256, 66), 39: (32, 17),
    40: (64, 36), 41: (128, 18), 42: (64, 18), 43: (1, 1),
}
# ggml now makes these interleaved layouts as it loads, and reads them from no file.
REMOVED = {"Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8", "IQ4_NL_4_4", "IQ4_NL_4_8", "IQ4_NL_8_8"}
# fmt: on


def label(path: str) -> str:
    """Return the last quant label in a file's path, in capitals, or "" if it has none."""
    labels = _LABEL.findall(path.upper())
    return labels[-1] if labels else ""


def has_standard_label(path: str) -> bool:
    """Whether llama.cpp makes the quant in a file's name. Forks add suffixes, as in Q8_0_R8."""
    return label(path) in FILE_TYPES.values() and f"{label(path)}_" not in path.upper()


def bits(path: str) -> int:
    """Estimate the bits per weight from a file's label. A file with none counts as Q8_0."""
    number = re.search(r"\d+", label(path))
    return max(1, int(number[0])) if number else 8
