"""Plug our CPU kernels into ggml, if they can be built and pass a self-test against its own."""

import ctypes
import functools
import math
import os
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from fireside.runtime.core import bindings, hardware
from fireside.runtime.kernels import build
from fireside.runtime.kernels.build import KernelStatus, KernelsUnavailable
from fireside.runtime.llama.graph import Graph, call, quantize_rows

# ggml's numbers for the quants that we pack.
QUANTS = {"Q4_0": 2, "Q5_0": 6, "Q8_0": 8, "Q4_K": 12, "Q5_K": 13, "Q6_K": 14}
QUANTS |= {"IQ4_NL": 20, "IQ4_XS": 23, "MXFP4": 39}
# The relative error allowed. Both sides round activations to bytes, but not quite alike.
TOLERANCE = 0.005


class Plugin:
    """A build of the kernels, loaded into this process."""

    def __init__(self, path: Path) -> None:
        if sys.platform != "win32":
            # The kernels look for ggml's symbols, which the bindings loaded for themselves alone.
            ctypes.CDLL(llama_cpp.llama_cpp._lib._name, os.RTLD_NOLOAD | os.RTLD_GLOBAL)
        self._library = ctypes.CDLL(str(path))
        self._library.fireside_plug_in.restype = ctypes.c_void_p
        self._library.fireside_worker_device.restype = ctypes.c_void_p

    def plug_in(self) -> int:
        """Register the kernels with ggml, and return the buffer type that packs weights."""
        return int(self._library.fireside_plug_in(hardware.num_cores()))

    def worker_device(self) -> int:
        """The CPU as a ggml device on which every quantized weight is packed."""
        return int(self._library.fireside_worker_device())

    def unplug(self) -> None:
        self._library.fireside_unplug()


def plug_in() -> KernelStatus:
    """Use our kernels if possible. This must precede the first model load, even a dry run."""
    return _load()[0]


def worker_device() -> int | None:
    """The device that a worker serves in place of ggml's CPU, if our kernels can run."""
    _, plugin = _load()
    return plugin.worker_device() if plugin else None


@functools.cache
def _load() -> tuple[KernelStatus, Plugin | None]:
    try:
        built = build.ensure_built()
        build.check_version(call("version", result=ctypes.c_char_p).decode(), build.GGML_VERSION)
        plugin = _plug_in_with_self_test(built)
    except KernelsUnavailable as error:
        return KernelStatus("", error.reason, error.hint), None
    return KernelStatus(built.instructions), plugin


def is_packed(ggml_type: int | None) -> bool:
    """Whether a matrix of this type is copied into our layout, when its model is on the CPU."""
    return ggml_type in QUANTS.values() and bool(plug_in().instructions)


def _plug_in_with_self_test(built: build.KernelBuild) -> Plugin:
    try:
        plugin = Plugin(built.path)
    except OSError as error:
        raise KernelsUnavailable(
            f"fireside's cannot be loaded ({error})",
            f"delete {built.path}, then run: fireside setup",
        ) from None
    expected = dict(_self_test_results())
    for name, actual in _self_test_results(plugin.plug_in()):
        relative_error = np.linalg.norm(actual - expected[name]) / np.linalg.norm(expected[name])
        if np.isnan(relative_error) or relative_error > TOLERANCE:
            plugin.unplug()
            raise KernelsUnavailable(
                f"fireside's for {built.instructions} disagree with them on {name}",
                f"please report this; {bindings.KERNELS_ENV_VAR}=off ends this warning",
            )
    return plugin


def _self_test_results(buffer_type: int = 0) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """Run a few small operations with whichever kernels are plugged in now."""
    with Graph() as graph:
        tokens, expert_ids = graph.tensor(_noise(3, 1, 512)), np.array([[1], [0], [0]], np.int32)
        # Two experts, each with one row more than its panels hold.
        for name, ggml_type in QUANTS.items():
            experts = graph.tensor(_test_weights(ggml_type), ggml_type, buffer_type)
            product = graph.op("mul_mat_id", experts, tokens, graph.tensor(expert_ids))
            yield name, graph.run(product, (3, 33))
        cells, q8_0 = _noise(2, 2, 64, 64), QUANTS["Q8_0"]
        caches = {
            "attention": [graph.tensor(each) for each in cells.astype(np.float16)],
            "8-bit attention": [graph.tensor(each, q8_0) for each in quantize_rows(cells, q8_0)],
        }
        mask = graph.tensor(np.triu(np.full((5, 64), -np.inf, np.float16), 40))
        queries = graph.tensor(_noise(6, 5, 64))
        for name, (keys, values) in caches.items():
            attention = graph.op("flash_attn_ext", queries, keys, values, mask, 0.25, 0.0, 0.0)
            yield name, graph.run(attention, (5, 6, 64))
        # Queries, keys and values; gates and betas; and the state. Three tokens and two heads.
        inputs = [*_noise(3, 3, 2, 32), *_noise(2, 3, 2, 1), _noise(2, 32, 32)]
        net = graph.op("gated_delta_net", *map(graph.tensor, inputs), 1)
        yield "the delta net", graph.run(net, (3 + 32, 2, 32))
        convolution = graph.op("ssm_conv", graph.tensor(_noise(64, 6)), graph.tensor(_noise(64, 4)))
        yield "the convolution", graph.run(convolution, (3, 64))


@functools.cache
def _test_weights(ggml_type: int) -> NDArray[np.uint8]:
    # Quantizing is slow, so a few blocks are repeated, in a different order in each row.
    blocks = quantize_rows(_noise(7, 256), ggml_type)
    return np.resize(blocks, (2, 33, 2 * blocks.shape[1]))


def _noise(*shape: int) -> NDArray[Any]:
    """Random numbers fixed by the shape, without the cost of importing NumPy's generators."""
    data = random.Random(repr(shape)).randbytes(2 * math.prod(shape))
    return np.frombuffer(data, np.int16).astype(np.float32).reshape(shape) / 2**15
