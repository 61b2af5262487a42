"""A small ggml graph on the CPU, with NumPy arrays going in and coming out."""

import contextlib
import ctypes
from collections.abc import Sequence
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from fireside.runtime.llama.library import ggml

MAX_NODES = 16
TYPES = {
    "float32": llama_cpp.GGML_TYPE_F32,
    "float16": llama_cpp.GGML_TYPE_F16,
    "int32": llama_cpp.GGML_TYPE_I32,
}


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


def call(name: str, *arguments: Any, result: Any = c_void_p) -> Any:
    """Call `ggml_<name>`, passing integers as 64 bits, which holds any pointer or size."""
    c_types = {int: c_int64, float: c_float, bool: c_bool}
    types = (c_types.get(type(argument), type(argument)) for argument in arguments)
    return ggml(f"ggml_{name}", result, *types)(*arguments)


def new_ggml_context() -> int:
    """Create a ggml context large enough to describe a small graph. It holds no tensor data."""
    return int(call("init", _InitParams(2**16, None, True)))


def quantize_rows(values: NDArray[np.float32], ggml_type: int) -> NDArray[np.uint8]:
    """Quantize the rows of a contiguous array to the bytes of one of ggml's types."""
    *rows, width = values.shape
    result = np.empty((*rows, call("row_size", ggml_type, width, result=c_size_t)), np.uint8)
    count = values.size // width
    call("quantize_chunk", ggml_type, values.ctypes.data, result.ctypes.data, 0, count, width, 0)
    return result


class Graph(contextlib.ExitStack):
    """A graph whose tensors are addresses, valid until it closes. Shapes are in NumPy's order."""

    def __init__(self, threads: int = 1) -> None:
        super().__init__()
        self._context = new_ggml_context()
        self.callback(call, "free", self._context)
        backend = call("backend_cpu_init")
        self.callback(call, "backend_free", backend)
        call("backend_cpu_set_n_threads", backend, threads)
        # Through a scheduler, as a model's graph runs.
        backends = (c_void_p * 1)(backend)
        self._scheduler = call("backend_sched_new", backends, 0, 1, 4 * MAX_NODES, False, False)
        self.callback(call, "backend_sched_free", self._scheduler)

    def tensor(
        self, array: NDArray[Any], ggml_type: int | None = None, buffer_type: int = 0
    ) -> int:
        """Copy an array into a tensor. With `ggml_type`, it holds the bytes of quantized rows."""
        array = np.ascontiguousarray(array)
        shape = [*reversed(array.shape), 1, 1, 1][:4]
        if ggml_type is None:
            ggml_type = TYPES[array.dtype.name]
        else:
            shape[0] = shape[0] // call("type_size", ggml_type) * call("blck_size", ggml_type)
        tensor = self.op("new_tensor_4d", ggml_type, *shape)
        buffer_type = buffer_type or call("backend_cpu_buffer_type")
        buffer = call("backend_buft_alloc_buffer", buffer_type, array.nbytes)
        self.callback(call, "backend_buffer_free", buffer)
        call("backend_tensor_alloc", buffer, tensor, call("backend_buffer_get_base", buffer))
        call("backend_tensor_set", tensor, array.ctypes.data, 0, array.nbytes)
        # Mark the buffer as weights, as llama.cpp's loader does.
        call("backend_buffer_set_usage", buffer, 1)
        return tensor

    def op(self, name: str, *arguments: float) -> int:
        """Add the operation `ggml_<name>`, and return its tensor."""
        return int(call(name, self._context, *arguments))

    def run(self, result: int, shape: Sequence[int]) -> NDArray[np.float32]:
        graph = self.op("new_graph_custom", MAX_NODES, False)
        call("build_forward_expand", graph, result)
        call("backend_sched_reset", self._scheduler)
        if call("backend_sched_graph_compute", self._scheduler, graph, result=c_int):
            raise MemoryError("ggml could not compute a graph")
        return self.read(result, shape)

    def read(self, tensor: int, shape: Sequence[int]) -> NDArray[np.float32]:
        """Copy out the start of a tensor's memory."""
        values = np.empty(shape, np.float32)
        call("backend_tensor_get", tensor, values.ctypes.data, 0, values.nbytes)
        return values
