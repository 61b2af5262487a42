"""Taking each row's best tokens on a GPU, so that only those cross to the host.

The library's own top-k sampler does not fit here. It builds a chain for every row that every slot
could output, reserves its graph anew when a request that needs whole rows comes or goes, and then
copies everybody's. So this steps in where the library asks the device for a micro-batch's logits,
and queues one top-k and one gather in place of that copy. The model's own graph is untouched.

Two things here are private to the library, and safe only because its version is pinned: the call
that gives a context's back ends, and the place of `get_tensor_async` among a back end's functions.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import llama_cpp
import numpy as np

from fireside.runtime.core.errors import EngineError
from fireside.runtime.ipc.plan import Plan
from fireside.runtime.llama import devices
from fireside.runtime.llama.backend import Logits, Rows, Shortlist, Wanted
from fireside.runtime.llama.graph import NODES, call, new_arena
from fireside.runtime.llama.library import array_at, ggml, view
from fireside.runtime.llama.model import Model, vocabulary_size
from fireside.runtime.llama.native import succeeded

# A step that wants more tokens of each row than this gets whole rows.
LONGEST = 1024
# In `struct ggml_backend` (ggml-backend-impl.h), this many pointers precede `get_tensor_async`.
GET_TENSOR_ASYNC = 4
# The bytes of a logit, and of a token.
ITEM = 4

_P = c_void_p
_Getter = ctypes.CFUNCTYPE(None, _P, _P, _P, c_size_t, c_size_t)
# What every step calls is declared once.
_reset_arena = ggml("ggml_reset", None, _P)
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
    """Where a shortlist pays. Other GPUs share the host's memory, and a worker may lack top-k."""
    return {device.name for device in devices.gpus() if device.kind == "discrete"}


def work_space(model: Model, plan: Plan, rows: int) -> int:
    """The GPU's bytes for shortlists, which the library's log leaves out.

    They are our buffer and the top-k kernel's scratch space. Vulkan's is the largest: up to the
    size of the logits, for lists shorter than 256.
    """
    if not (plan.devices and discrete_gpus().intersection(plan.devices)):
        return 0
    return rows * (2 * LONGEST + vocabulary_size(model.pointer)) * ITEM


class Outputs:
    """A context's rows of logits: shortlisted where that pays, and otherwise whole."""

    def __init__(self, context: Any, most_rows: int) -> None:
        self._context = context
        self._width = vocabulary_size(llama_cpp.llama_get_model(context))
        self._shortlister = None
        if names := discrete_gpus():
            scheduler = ggml("_ZNK13llama_context9get_schedEv", _P, _P)(context)
            count = call("backend_sched_get_n_backends", scheduler, result=c_int)
            backends = [call("backend_sched_get_backend", scheduler, n) for n in range(count)]
            name = ggml("ggml_backend_name", c_char_p, _P)
            if gpus := [backend for backend in backends if name(backend).decode() in names]:
                # The output layer is on the last.
                self._shortlister = Shortlister(gpus[-1], self._width, most_rows)

    def of(self, step: Callable[[], int], rows: int, wanted: Wanted | None) -> Rows | None:
        """Make a decode call that has this many outputs. None if it found no room."""
        shortlister = self._shortlister
        if shortlister and rows and wanted and wanted.best <= min(LONGEST, self._width):
            status = shortlister.during(step, rows, wanted)
        else:
            status, shortlister = step(), None
        if not succeeded(status):
            return None
        if not rows:
            return np.empty((0, self._width), np.float32)
        logits = view(llama_cpp.llama_get_logits(self._context), rows, self._width)
        return shortlister.result(logits) if shortlister else logits

    def close(self) -> None:
        if self._shortlister:
            llama_cpp.llama_synchronize(self._context)
            self._shortlister.close()


class Shortlister:
    """Stands in for one back end's copies to the host, for the length of a decode call."""

    def __init__(self, backend: int, width: int, most_rows: int) -> None:
        self._backend, self._width = backend, width
        self._getter = c_void_p.from_address(backend + GET_TENSOR_ASYNC * ctypes.sizeof(_P))
        self._theirs = self._getter.value
        self._callback = _Getter(self._intercept)
        self._ours = ctypes.cast(self._callback, _P).value
        # Each buffer holds tokens in its first half, and their logits in its second.
        self._half = most_rows * LONGEST * ITEM
        device = call("backend_get_device", backend)
        # Only a copy to pinned memory is queued. Any other would wait for the device.
        pinned = call("backend_dev_host_buffer_type", device) or call("backend_cpu_buffer_type")
        self._on_host, self._on_device = (
            call("backend_buft_alloc_buffer", kind, 2 * self._half)
            for kind in (pinned, call("backend_dev_buffer_type", device))
        )
        if not (self._on_host and self._on_device):
            raise EngineError("the GPU has no memory left", "pass a smaller --ctx")
        self._host = call("backend_buffer_get_base", self._on_host)
        self._device = call("backend_buffer_get_base", self._on_device)
        self._arena = new_arena()
        # Of the current call: its rows, what is wanted of them, and how many are shortlisted.
        self._rows, self._wanted, self._taken = 0, Wanted(0), 0
        self._error: BaseException | None = None

    def during(self, step: Callable[[], int], rows: int, wanted: Wanted) -> int:
        self._rows, self._wanted, self._taken, self._error = rows, wanted, 0, None
        self._getter.value = self._ours
        try:
            status = step()
        finally:
            self._getter.value = self._theirs
        if self._error:
            raise self._error
        return status

    def result(self, logits: Logits) -> Rows:
        """`logits` is the library's own buffer, once the device has finished."""
        if not self._taken:
            return logits
        best, whole = self._wanted
        order = slice(None) if whole else logits[:, 0].astype(np.intp)
        tokens = array_at(self._host, np.int32, self._rows, best)
        scores = array_at(self._host + self._half, np.float32, self._rows, best)
        return Shortlist(tokens[order], scores[order], {row: logits[row] for row in whole})

    def close(self) -> None:
        call("free", self._arena)
        call("backend_buffer_free", self._on_device)
        call("backend_buffer_free", self._on_host)

    def _intercept(self, _: int, tensor: int, data: int, offset: int, size: int) -> None:
        self._getter.value = self._theirs
        try:
            self._copy(tensor, data, offset, size)
        except BaseException as error:
            # ctypes would print it and go on.
            self._error = error
        self._getter.value = self._ours

    def _copy(self, tensor: int, data: int, offset: int, size: int) -> None:
        length, whole = self._width * ITEM, self._wanted.whole
        rows = size // length
        # The library does not say which rows a micro-batch holds, unless it holds them all.
        known = rows == self._rows or not whole
        if not (known and _tensor_name(tensor) == b"result_output" and self._take(tensor, rows)):
            _fetch(self._backend, tensor, data, offset, size)
        elif whole:
            for row in whole:
                _fetch(self._backend, tensor, data + row * length, row * length, length)
        else:
            # It sorts its rows afterwards. Leave in each the number of its shortlist.
            numbers = range(self._taken - rows, self._taken)
            array_at(data, np.float32, rows, self._width)[:, 0] = numbers

    def _take(self, tensor: int, rows: int) -> bool:
        """Queue a micro-batch's top-k, and its copy. False if the device has no such kernel."""
        arena, best = self._arena, self._wanted.best
        _reset_arena(arena)
        # An alias has no sources, so the graph ends there and does not take in the model's.
        logits = _alias(arena, tensor)
        columns = _reshape(arena, logits, 1, self._width, rows)
        tokens = _top_k(arena, logits, best)
        scores = _gather(arena, columns, tokens)
        if not (_supports(self._backend, tokens) and _supports(self._backend, scores)):
            return False
        _place_view(logits)
        _place_view(columns)
        _place(self._on_device, tokens, self._device)
        _place(self._on_device, scores, self._device + self._half)
        graph = _new_graph(arena, NODES, False)
        _add_to_graph(graph, scores)
        if compute(self._backend, graph):
            raise EngineError("the GPU failed to choose a step's tokens", "try again")
        start, size = self._host + self._taken * best * ITEM, rows * best * ITEM
        _fetch(self._backend, tokens, start, 0, size)
        _fetch(self._backend, scores, start + self._half, 0, size)
        self._taken += rows
        return True
