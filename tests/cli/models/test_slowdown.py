"""A slowdown's way from the engine to the user, who is told once."""

import os

from tests.conftest import fireside
from tests.support.models import install
from tests.support.scripted import scripted_model

# Loaded by the engine's Python: whatever they take, a few steps count as a slowdown.
PATCH = """
import sys
if "fireside.runtime.engine.main" in sys.orig_argv:
    from fireside.runtime.core.status import Slowdown
    from fireside.runtime.engine import loading, loop
    from fireside.runtime.engine.scheduling import slowdown

    slowdown.MIN_DURATION_S, loop.ACTIVITY_INTERVAL_S = 0, 1e-6
    found = Slowdown("threads", "it crawls")
    loading.build_monitor = lambda *_: slowdown.SlowdownMonitor(0, 999, 1, lambda run: found)
"""


def test_a_pipe_is_told_once_on_stderr_even_across_engines(home, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(PATCH, encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    words = [f" w{number}" for number in range(40)]
    model = install(scripted_model(tmp_path / "m.gguf", words), "a/m")

    # A batch shows no such warning, and so must not use it up.
    assert fireside("batch", model, input="Hi\n").returncode == 0
    fireside("stop")
    first = fireside("chat", model, input="Hi")
    assert (first.stdout.split(), first.stderr) == ("".join(words).split(), "warning: it crawls\n")
    assert fireside("chat", model, input="Hi").stderr == ""
    fireside("stop")
    assert fireside("chat", model, input="Hi").stderr == ""
    assert "it crawls" in fireside("ps").stderr
    assert "it crawls" in fireside("logs").stdout
