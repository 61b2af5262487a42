"""A real server on a machine whose memory runs out, as far as its engine can tell."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

from tests.conftest import fireside
from tests.support.random_models import random_model
from tests.support.servers import engines, serving, wait_for

CELL_BYTES = 2048
# Loaded by the engine's Python: once the model is loaded, its cache has RAM for 1,000 cells.
PATCH = f"""
import sys
if "fireside.runtime.engine.main" in sys.orig_argv:
    from fireside.runtime.core import bindings, hardware

    bindings.activate()
    from fireside.runtime.llama import cache_memory

    def memory_headroom(swap):
        unused_bytes = cache_memory.unused_bytes()
        return (1000 - 4096) * {CELL_BYTES} + unused_bytes if swap and unused_bytes else 10**12

    hardware.memory_headroom = memory_headroom
    cache_memory.CHECK_INTERVAL_S = 0
"""


def cells_held():
    (model,) = json.loads(fireside("ps", "--json").stdout)
    return 4096 - (model["memory"] - model["memory_used"]) / CELL_BYTES


def test_a_request_that_fills_the_machine_fails_alone(home, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(PATCH, encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    model = random_model(tmp_path / "m.gguf", "llama")
    with serving(model, "--ctx", 4096, "--device", "cpu") as server, ThreadPoolExecutor() as pool:
        server.say("a" * 600, max_tokens=1)
        engine = engines(server.pid)
        wait_for(lambda: 600 < cells_held() < 700)

        prompts = ["b" * 300, "c" * 2000, "d" * 300, "e" * 300]
        responses = list(pool.map(lambda prompt: server.chat(prompt, max_tokens=20), prompts))
        assert [response.status_code for response in responses] == [200, 500, 200, 200]
        message = responses[1].json()["error"]["message"]
        assert "run out of memory" in message and "close other programs" in message

        assert server.chat("f" * 2000).status_code == 500
        wait_for(lambda: cells_held() == 0)
        server.say("g" * 600, max_tokens=1)
        assert engines(server.pid) == engine
