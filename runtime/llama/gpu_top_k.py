"""Take each row's top-k logits on a GPU, so that only those are copied to the host.

llama.cpp's own top-k sampler does not fit here. It builds a chain for every row that every slot
could output, reserves its graph anew when a request that needs full rows comes or goes, and then
copies everybody's. So this intercepts llama.cpp's request to the device for a micro-batch's logits,
and queues one top-k and one gather in place of that copy. The model's own graph is untouched.

Two things here are private to llama.cpp, and safe only because its version is pinned: the call
that gives a context's backends, and the place of `get_tensor_async` among a backend's functions.
"""

import contextlib
import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import llama_cpp
import numpy as np

from fireside.runtime.core.errors import EngineError
from fireside.runtime.ipc.plan import Plan
from fireside.runtime.llama import devices
from fireside.runtime.llama.backend import Logits, LogitsRequest, Rows, TopKLogits
from fireside.runtime.llama.context_ops import check_decode_status
from fireside.runtime.llama.graph import MAX_NODES, call, new_ggml_context
from fireside.runtime.llama.library import array_at, ggml, view
from fireside.runtime.llama.model import Model, vocabulary_size

# As GCC and Clang mangle it, and as MSVC does.
GET_SCHEDULER_SYMBOLS = (
    "_ZNK13llama_context9get_schedEv",
    "?get_sched@llama_context@@QEBAPEAUggml_backend_sched@@XZ",
)
# A step that needs more of each row's top tokens than this gets full rows.
MAX_K = 1024
# In `struct ggml_backend` (ggml-backend-impl.h), this many pointers precede `get_tensor_async`.
GET_TENSOR_ASYNC = 4
# The bytes of a logit, and of a token.
ITEM_BYTES = 4

_P = c_void_p
_Getter = ctypes.CFUNCTYPE(None, _P, _P, _P, c_size_t, c_size_t)
# Declared once here, since every step calls them.
_reset_context = ggml("ggml_reset", None, _P)
_tensor_name = ggml("ggml_get_name", c_char_p, _P)
_alias = ggml("ggml_view_tensor", _P, _P, _P)
_reshape = ggml("ggml_reshape_3d", _P, _P, _P, c_int64, c_int64, c_int64)
_top_k = ggml("ggml_top_k", _P, _P, _P, c_int)
_gather = ggml("ggml_get_rows", _P, _P, _P, _P)
_place_view = ggml("ggml_backend_view_init", c_int, _P)
_place = ggml("ggml_backend_tensor_alloc", c_int, _P, _P, _P)
_new_graph = ggml("ggml_new_graph_custom", _P, _P, c_size_t, c_bool)
_add_to_graph = ggml("ggml_build_forward_expand", None, _P, _P)
_supports = ggml("ggml_backend_supports_op", c_bool, _P, _P)
_fetch = ggml("ggml_backend_tensor_get_async", None, _P, _P, _P, c_size_t, c_size_t)
compute = ggml("ggml_backend_graph_compute_async", c_int, _P, _P)


def discrete_gpus() -> set[str]:
    """The GPUs on which top-k pays. Others share the host's memory, and a worker may lack it."""
    return {device.name for device in devices.gpus() if device.kind == "discrete"}


def top_k_bytes(model: Model, plan: Plan, num_rows: int) -> int:
    """The GPU memory that top-k takes, which llama.cpp's log leaves out.

    It is our buffer and the top-k kernel's scratch space. Vulkan's is the largest: up to the
    size of the logits, for k under 256.
    """
    if not (plan.devices and discrete_gpus().intersection(plan.devices)):
        return 0
    return num_rows * (2 * MAX_K + vocabulary_size(model.pointer)) * ITEM_BYTES


def _scheduler_of(context: Any) -> int | None:
    """Call llama_context::get_sched(), or return None if this build does not export it."""
    for name in GET_SCHEDULER_SYMBOLS:
        with contextlib.suppress(AttributeError):
            return int(ggml(name, _P, _P)(context))
    return None


class LogitsReader:
    """Runs a context's steps and reads their logits: the top k where that pays, else full rows."""

    def __init__(self, context: Any, max_rows: int) -> None:
        self._context = context
        self._vocab_size = vocabulary_size(llama_cpp.llama_get_model(context))
        self._gpu_top_k = None
        if (names := discrete_gpus()) and (scheduler := _scheduler_of(context)):
            count = call("backend_sched_get_n_backends", scheduler, result=c_int)
            backends = [call("backend_sched_get_backend", scheduler, n) for n in range(count)]
            name = ggml("ggml_backend_name", c_char_p, _P)
            if gpus := [backend for backend in backends if name(backend).decode() in names]:
                # The output layer is on the last.
                self._gpu_top_k = GpuTopK(gpus[-1], self._vocab_size, max_rows)

    def run(
        self, step: Callable[[], int], num_rows: int, request: LogitsRequest | None
    ) -> Rows | None:
        """Make a decode call that outputs this many rows. None if the KV cache is full."""
        gpu_top_k = self._gpu_top_k
        if gpu_top_k and num_rows and request and request.top_k <= min(MAX_K, self._vocab_size):
            status = gpu_top_k.intercept_step(step, num_rows, request)
        else:
            status, gpu_top_k = step(), None
        if not check_decode_status(status):
            return None
        if not num_rows:
            return np.empty((0, self._vocab_size), np.float32)
        logits = view(llama_cpp.llama_get_logits(self._context), num_rows, self._vocab_size)
        return gpu_top_k.result(logits) if gpu_top_k else logits

    def close(self) -> None:
        if self._gpu_top_k:
            llama_cpp.llama_synchronize(self._context)
            self._gpu_top_k.close()


class GpuTopK:
    """Replaces one backend's copies of logits to the host, for the length of a decode call."""

    def __init__(self, backend: int, vocab_size: int, max_rows: int) -> None:
        self._backend, self._vocab_size = backend, vocab_size
        self._getter = c_void_p.from_address(backend + GET_TENSOR_ASYNC * ctypes.sizeof(_P))
        self._original_getter = self._getter.value
        self._callback = _Getter(self._intercept)
        self._patched_getter = ctypes.cast(self._callback, _P).value
        # Each buffer holds tokens in its first half, and their logits in its second.
        self._logits_offset = max_rows * MAX_K * ITEM_BYTES
        device = call("backend_get_device", backend)
        # Only a copy to pinned memory is queued. Any other would wait for the device.
        pinned = call("backend_dev_host_buffer_type", device) or call("backend_cpu_buffer_type")
        self._host_buffer, self._device_buffer = (
            call("backend_buft_alloc_buffer", buffer_type, 2 * self._logits_offset)
            for buffer_type in (pinned, call("backend_dev_buffer_type", device))
        )
        if not (self._host_buffer and self._device_buffer):
            raise EngineError("the GPU has no memory left", "pass a smaller --ctx")
        self._host_address = call("backend_buffer_get_base", self._host_buffer)
        self._device_address = call("backend_buffer_get_base", self._device_buffer)
        self._ggml_context = new_ggml_context()
        # Of the current call: its rows, what is needed of them, and how many have had their top-k.
        self._num_rows, self._request, self._num_done = 0, LogitsRequest(0), 0
        self._error: BaseException | None = None

    def intercept_step(self, step: Callable[[], int], num_rows: int, request: LogitsRequest) -> int:
        self._num_rows, self._request, self._num_done, self._error = num_rows, request, 0, None
        self._getter.value = self._patched_getter
        try:
            status = step()
        finally:
            self._getter.value = self._original_getter
        if self._error:
            raise self._error
        return status

    def result(self, logits: Logits) -> Rows:
        """Collect the step's rows. `logits` is llama.cpp's buffer, once the device has finished."""
        if not self._num_done:
            return logits
        k, full_rows = self._request
        order = slice(None) if full_rows else logits[:, 0].astype(np.intp)
        shape = self._num_rows, k
        tokens = array_at(self._host_address, np.int32, *shape)
        scores = array_at(self._host_address + self._logits_offset, np.float32, *shape)
        return TopKLogits(tokens[order], scores[order], {row: logits[row] for row in full_rows})

    def close(self) -> None:
        call("free", self._ggml_context)
        call("backend_buffer_free", self._device_buffer)
        call("backend_buffer_free", self._host_buffer)

    def _intercept(self, _: int, tensor: int, data: int, offset: int, size: int) -> None:
        self._getter.value = self._original_getter
        try:
            self._copy(tensor, data, offset, size)
        except BaseException as error:
            # ctypes would only print an exception that left the callback.
            self._error = error
        self._getter.value = self._patched_getter

    def _copy(self, tensor: int, data: int, offset: int, size: int) -> None:
        row_bytes, full_rows = self._vocab_size * ITEM_BYTES, self._request.full_rows
        num_rows = size // row_bytes
        # llama.cpp does not say which rows a micro-batch holds, unless it holds them all.
        can_find_full_rows = num_rows == self._num_rows or not full_rows
        applies = can_find_full_rows and _tensor_name(tensor) == b"result_output"
        if not (applies and self._queue_top_k(tensor, num_rows)):
            _fetch(self._backend, tensor, data, offset, size)
        elif full_rows:
            for row in full_rows:
                _fetch(self._backend, tensor, data + row * row_bytes, row * row_bytes, row_bytes)
        else:
            # llama.cpp reorders its rows afterwards, so leave in each the index of its top-k.
            numbers = range(self._num_done - num_rows, self._num_done)
            array_at(data, np.float32, num_rows, self._vocab_size)[:, 0] = numbers

    def _queue_top_k(self, tensor: int, num_rows: int) -> bool:
        """Queue a micro-batch's top-k, and its copy. False if the device has no such kernel."""
        context, k = self._ggml_context, self._request.top_k
        _reset_context(context)
        # An alias has no sources, so the graph ends there and does not take in the model's.
        logits = _alias(context, tensor)
        columns = _reshape(context, logits, 1, self._vocab_size, num_rows)
        tokens = _top_k(context, logits, k)
        scores = _gather(context, columns, tokens)
        if not (_supports(self._backend, tokens) and _supports(self._backend, scores)):
            return False
        _place_view(logits)
        _place_view(columns)
        _place(self._device_buffer, tokens, self._device_address)
        _place(self._device_buffer, scores, self._device_address + self._logits_offset)
        graph = _new_graph(context, MAX_NODES, False)
        _add_to_graph(graph, scores)
        if compute(self._backend, graph):
            raise EngineError("the GPU failed to choose a step's tokens", "try again")
        start = self._host_address + self._num_done * k * ITEM_BYTES
        size = num_rows * k * ITEM_BYTES
        _fetch(self._backend, tokens, start, 0, size)
        _fetch(self._backend, scores, start + self._logits_offset, 0, size)
        self._num_done += num_rows
        return True
