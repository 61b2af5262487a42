"""The only code that calls llama.cpp, ggml and libmtmd, through the bindings and ctypes."""

from fireside.runtime.core import bindings

bindings.activate()
