"""A model's weights and adapters, loaded as a plan says."""

import ctypes
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llama_cpp

from fireside.runtime.core.errors import EngineError, FiresideError, NoRoom
from fireside.runtime.ipc.plan import Plan
from fireside.runtime.llama import kernels
from fireside.runtime.llama.library import captured_log, device_named, ggml
from fireside.runtime.placement.weights import EXPERTS

_cpu_buffer = ggml("ggml_backend_cpu_buffer_type", ctypes.c_void_p)


class _Placement(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer", ctypes.c_void_p))


class Model:
    """With `trial`, nothing is read or allocated, so a context's log tells what it would need."""

    def __init__(
        self,
        path: Path,
        plan: Plan,
        *,
        trial: bool = False,
        progress: Callable[[float], None] = lambda _: None,
    ) -> None:
        def report(fraction: float, _: object) -> bool:
            progress(fraction)
            return True

        kernels.plug_in()
        # The library keeps pointers to these arrays, each of which ends with a null entry.
        self._devices = (ctypes.c_void_p * (len(plan.devices) + 1))(
            *(device_named(name.encode()) for name in plan.devices)
        )
        self._split = (ctypes.c_float * llama_cpp.llama_max_devices())(*plan.split)
        self._placements = (_Placement * 2)()
        self._report = llama_cpp.llama_progress_callback(report)

        params = llama_cpp.llama_model_default_params()
        params.devices = ctypes.addressof(self._devices)
        params.tensor_split = self._split
        params.n_gpu_layers = plan.gpu_layers
        params.use_extra_bufts = not plan.paged  # Packed weights are copies, and cannot page.
        params.load_mtp = plan.head
        params.progress_callback = self._report
        if plan.cpu_experts:
            layers = "|".join(map(str, range(plan.cpu_experts)))
            pattern = rf"blk\.({layers}){EXPERTS}"
            self._placements[0] = _Placement(pattern.encode(), _cpu_buffer())
            params.tensor_buft_overrides = ctypes.addressof(self._placements)
        if trial:
            params.no_alloc = True
            params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE

        with captured_log() as log:
            self.pointer: Any = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not self.pointer:
            raise load_error(path.name, log)
        self.path, self.name = path, path.name
        self.window: int = llama_cpp.llama_model_n_swa(self.pointer)
        self.recurrent: bool = llama_cpp.llama_model_is_recurrent(
            self.pointer
        ) or llama_cpp.llama_model_is_hybrid(self.pointer)

    def load_adapter(self, path: str) -> Any:
        with captured_log() as log:
            adapter = llama_cpp.llama_adapter_lora_init(self.pointer, os.fsencode(path))
        if not adapter:
            raise EngineError(
                f"{Path(path).name} is no adapter for {self.name}",
                "pass a LoRA adapter in GGUF form that was trained on this model",
                private=cause(log),
            )
        return adapter

    def close(self) -> None:
        llama_cpp.llama_model_free(self.pointer)


def vocabulary_size(model: Any) -> int:
    vocabulary: Any = llama_cpp.llama_model_get_vocab(model)
    return int(llama_cpp.llama_vocab_n_tokens(vocabulary))


def load_error(name: str, log: list[str]) -> FiresideError:
    """Explain a failed load from the library's log."""
    text = "".join(log)
    if architecture := re.search(r"unknown model architecture: '(.*?)'", text):
        return EngineError(
            f"{name} has the architecture {architecture[1]!r}, which this engine does not know",
            "update fireside, or choose another model",
        )
    if is_out_of_memory(log):
        return NoRoom(
            f"there is not enough memory for {name}",
            "pass a smaller --ctx, close other programs, or choose a smaller quant",
            private=cause(log),
        )
    if "V cache" in text or "K cache type" in text:
        return EngineError(f"{name} cannot be loaded so", "leave out --kv-type", private=cause(log))
    return EngineError(
        f"{name} could not be loaded",
        "the file may be damaged or too new for this engine: pull it again, or update fireside",
        private=cause(log),
    )


def is_out_of_memory(log: list[str]) -> bool:
    return bool(re.search(r"out of memory|(failed|unable) to allocate", "".join(log)))


def cause(log: list[str]) -> str:
    """The first error in llama.cpp's log, without its function's name. It may hold a path."""
    complaints = (line for line in log if re.search(r"error|failed|unable", line, re.IGNORECASE))
    return re.sub(r"^\w+: ", "", next(complaints, "no reason given").strip())
