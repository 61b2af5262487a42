"""The only code that touches llama.cpp."""

from fireside.runtime.core import bindings

bindings.activate()
