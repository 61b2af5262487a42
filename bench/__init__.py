"""The benchmark behind docs/performance.md; scripts/bench runs it."""

from fireside.runtime.core import bindings

bindings.activate()
