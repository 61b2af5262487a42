"""The devices that the engine can use. Run as a program, it lists this machine's as JSON."""

import contextlib
import ctypes
import os
import sys
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p

import llama_cpp
import msgspec
import psutil

from fireside.runtime.core import keys
from fireside.runtime.core.errors import EngineError
from fireside.runtime.core.status import Share, held
from fireside.runtime.kernels import build
from fireside.runtime.llama import kernels, rpc
from fireside.runtime.llama.library import ggml
from fireside.runtime.placement.sizes import Device, Kind, room_of
from fireside.runtime.workers.protocol import Offer

GPU, INTEGRATED_GPU = 1, 2

_count = ggml("ggml_backend_dev_count", c_size_t)
_get = ggml("ggml_backend_dev_get", c_void_p, c_size_t)
_type = ggml("ggml_backend_dev_type", c_int, c_void_p)
_name = ggml("ggml_backend_dev_name", c_char_p, c_void_p)
_description = ggml("ggml_backend_dev_description", c_char_p, c_void_p)
_memory = ggml("ggml_backend_dev_memory", None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))
_backend_named = ggml("ggml_backend_reg_by_name", c_void_p, c_char_p)
_backend_count = ggml("ggml_backend_reg_dev_count", c_size_t, c_void_p)
_backend_get = ggml("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)
_register = ggml("ggml_backend_register", None, c_void_p)


def gpus(others: tuple[Share, ...] = ()) -> list[Device]:
    """This machine's GPUs, with the memory that is free beside the `others` of loaded models."""
    found = []
    for handle in map(_get, range(_count())):
        name, description = _name(handle).decode(), _description(handle).decode().strip()
        if _type(handle) not in (GPU, INTEGRATED_GPU) or name.startswith("RPC"):
            continue
        # The bindings force Metal on for every Mac, but its kernels are written for Apple's GPUs.
        metal = name.startswith("MTL")
        if metal and not description.startswith("Apple"):
            continue
        free, total = c_size_t(), c_size_t()
        _memory(handle, ctypes.byref(free), ctypes.byref(total))
        # Metal calls its GPU discrete, though it shares the CPU's memory.
        shared = _type(handle) == INTEGRATED_GPU or metal
        # Firmware can set most of the memory aside for such a GPU, and the system never sees it.
        shared = shared and total.value <= 1.1 * psutil.virtual_memory().total
        kind: Kind = "integrated" if shared else "discrete"
        # Metal counts only what this process has taken.
        unseen = held(others, name) if metal else 0
        room = room_of(free.value - unseen, total.value)
        found.append(Device(name, description, kind, room, total.value))
    return found


def has_rpc() -> bool:
    return bool(_backend_named(b"RPC"))


def require_rpc() -> None:
    if not has_rpc():
        raise EngineError(
            "this engine was built without RPC, which workers need", "run: fireside setup --compile"
        )


def connect(worker: str, offer: Offer, key: str | None) -> list[str]:
    """Add a worker's devices to the engine's, and return the names that ggml gives them."""
    require_rpc()
    # ggml takes a worker to support every operation, and these lack attention over rows.
    if any(device.name.startswith(("Vulkan", "ROCm")) for device in offer.devices):
        os.environ["LLAMA_KV_ROWS_DISABLE"] = "1"
    shared_key = keys.for_workers(key)
    rpc.depend_on(worker, offer, shared_key)
    relay = rpc.start_relay(worker, shared_key)
    backend = ggml("ggml_backend_rpc_add_server", c_void_p, c_char_p)(relay.encode())
    if not backend:
        raise rpc.gone([worker])
    _register(backend)
    handles = [_backend_get(backend, index) for index in range(_backend_count(backend))]
    return [_name(handle).decode() for handle in handles]


if __name__ == "__main__":
    if "--retry" in sys.argv:
        # If they still cannot be had, the report says why.
        with contextlib.suppress(build.KernelsUnused):
            build.ready(retry=True)
    features = llama_cpp.llama_print_system_info().decode()
    report = {"gpus": gpus(), "rpc": has_rpc(), "features": features}
    report["kernels"] = kernels.plug_in()
    print(msgspec.json.encode(report).decode())
