"""Plug our CPU kernels into ggml, if they can be built and are seen to agree with its own."""

import ctypes
import functools
import math
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from fireside.runtime.core import hardware
from fireside.runtime.kernels import build
from fireside.runtime.kernels.build import KernelsInUse, KernelsUnused
from fireside.runtime.llama.graph import Graph, call, quantised

# ggml's numbers for the quants that we pack.
QUANTS = {"Q4_0": 2, "Q5_0": 6, "Q8_0": 8, "Q4_K": 12, "Q5_K": 13, "Q6_K": 14}
QUANTS |= {"IQ4_NL": 20, "IQ4_XS": 23, "MXFP4": 39}
# As a share of the results' size. Both sides round activations to bytes, but not quite alike.
TOLERANCE = 0.005


class Plugin:
    """A build of the kernels, loaded into this process."""

    def __init__(self, path: Path) -> None:
        # The kernels look for ggml's symbols, which the bindings loaded for themselves alone.
        ctypes.CDLL(llama_cpp.llama_cpp._lib._name, os.RTLD_NOLOAD | os.RTLD_GLOBAL)
        self._library = ctypes.CDLL(str(path))
        self._library.fireside_plug_in.restype = ctypes.c_void_p

    def plug_in(self) -> int:
        """Returns the type of buffer that packs weights."""
        return int(self._library.fireside_plug_in(hardware.cores()))

    def unplug(self) -> None:
        self._library.fireside_unplug()


@functools.cache
def plug_in() -> KernelsInUse:
    """Must come before the first model is loaded, trials included."""
    try:
        built = build.ready()
        build.check_version(call("version", result=ctypes.c_char_p).decode(), build.WRITTEN_FOR[1])
        _plug_in_checked(built)
    except KernelsUnused as error:
        return KernelsInUse("", error.reason, error.hint)
    return KernelsInUse(built.instructions)


def packs(kind: int | None) -> bool:
    """Whether a matrix of this type is copied into our layout, when its model is on the CPU."""
    return kind in QUANTS.values() and bool(plug_in().instructions)


def _plug_in_checked(built: build.KernelBuild) -> None:
    try:
        plugin = Plugin(built.path)
    except OSError as error:
        raise KernelsUnused(
            f"fireside's cannot be loaded ({error})",
            f"delete {built.path}, then run: fireside setup",
        ) from None
    expected = dict(_samples())
    for name, found in _samples(plugin.plug_in()):
        gap = np.linalg.norm(found - expected[name]) / np.linalg.norm(expected[name])
        if np.isnan(gap) or gap > TOLERANCE:
            plugin.unplug()
            raise KernelsUnused(
                f"fireside's for {built.instructions} disagree with them on {name}",
                f"please report this; {build.SETTING}=off ends this warning",
            )


def _samples(buffer_type: int = 0) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """The results of a few small operations, from the kernels that ggml now has."""
    with Graph() as graph:
        tokens, choices = graph.tensor(_noise(3, 1, 512)), np.array([[1], [0], [0]], np.int32)
        # Two experts, each with one row more than its tiles hold.
        for name, kind in QUANTS.items():
            experts = graph.tensor(_weights(kind), kind, buffer_type)
            product = graph.op("mul_mat_id", experts, tokens, graph.tensor(choices))
            yield name, graph.run(product, (3, 17))
        keys, values = map(graph.tensor, _noise(2, 2, 64, 64).astype(np.float16))
        mask = graph.tensor(np.triu(np.full((5, 64), -np.inf, np.float16), 40))
        queries = graph.tensor(_noise(6, 5, 64))
        attention = graph.op("flash_attn_ext", queries, keys, values, mask, 0.25, 0.0, 0.0)
        yield "attention", graph.run(attention, (5, 6, 64))


@functools.cache
def _weights(kind: int) -> NDArray[np.uint8]:
    # Quantising is slow, so a few blocks are repeated, in a different order in each row.
    blocks = quantised(_noise(7, 256), kind)
    return np.resize(blocks, (2, 17, 2 * blocks.shape[1]))


def _noise(*shape: int) -> NDArray[Any]:
    """The same numbers for the same shape, without the cost of importing NumPy's generators."""
    data = random.Random(repr(shape)).randbytes(2 * math.prod(shape))
    return np.frombuffer(data, np.int16).astype(np.float32).reshape(shape) / 2**15
