"""What `fireside setup` does once it has an engine."""

import pytest

from fireside.cli.commands.setup import setup
from fireside.runtime.core.errors import EngineError
from fireside.runtime.install import probe, zig
from fireside.runtime.install.setup import Installer
from fireside.runtime.placement.sizes import Device


@pytest.mark.parametrize("gpus", [[], [Device("CUDA0", "A card", "discrete", 0)]])
def test_gpus_are_timed_and_a_failure_of_that_is_no_error(home, monkeypatch, gpus):
    modules = []

    def crash(_, module):
        modules.append(module)
        raise EngineError("it crashed")

    monkeypatch.setattr(Installer, "install", lambda *_: probe.BindingsReport(gpus, True, ""))
    monkeypatch.setattr(zig, "build_now", lambda _: False)
    monkeypatch.setattr(probe, "_run", crash)
    setup("cpu")
    assert modules == (["speed_test"] if gpus else [])
