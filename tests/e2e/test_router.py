"""The recipe in docs/serve.md: two replicas behind smg, on ports that are free here."""

import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from bench.processes import free_port
from tests.conftest import FIRESIDE
from tests.support.models import install
from tests.support.scripted import scripted_model
from tests.support.servers import wait_for

PAGE = (Path(__file__).parents[2] / "docs/serve.md").read_text()
[RECIPE] = re.findall(r"^```sh\n([^`]*smg launch[^`]*)^```", PAGE, re.MULTILINE)
pytestmark = pytest.mark.posix("the recipe is for sh")


@pytest.fixture
def recipe(home, tmp_path):
    """The shell that runs it, and a client of the router once that has found both replicas."""
    install(scripted_model(tmp_path / "m.gguf", ["Hello"], context=4096), "smollm2")
    ports = {port: str(free_port()) for port in ("8080", "8081", "8082", "9090")}
    script = re.sub("|".join(ports), lambda port: ports[port[0]], RECIPE)
    env = os.environ | {"PATH": f"{Path(FIRESIDE).parent}:{os.environ['PATH']}"}
    shell = subprocess.Popen(["sh", "-c", script + "wait"], env=env, start_new_session=True)
    router = httpx.Client(base_url=f"http://127.0.0.1:{ports['8080']}", timeout=60, trust_env=False)

    def is_ready():
        with suppress(httpx.TransportError):
            return router.get("/readiness").json().get("healthy_workers") == 2

    try:
        wait_for(is_ready, 120)
        yield psutil.Process(shell.pid), router
    finally:
        os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()


def ask(router, messages):
    response = router.post("/v1/chat/completions", json={"model": "smollm2", "messages": messages})
    assert response.status_code == 200, response.text
    messages += [response.json()["choices"][0]["message"], {"role": "user", "content": "Go on"}]
    return response.json()["usage"]


def test_follow_ups_find_their_cache_and_a_dead_replica_loses_no_new_request(recipe):
    shell, router = recipe
    family = shell.children(recursive=True)
    listening = [c for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}

    chats = [[{"role": "user", "content": f"{letter * 9} " * 40}] for letter in "abcdef"]
    first = [ask(router, chat) for chat in chats]
    # In another order, so that taking the replicas by turns would not do.
    for before, chat in reversed(list(zip(first, chats, strict=True))):
        cached = ask(router, chat)["prompt_tokens_details"]["cached_tokens"]
        assert cached >= before["prompt_tokens"]

    next(process for process in shell.children() if "serve" in process.cmdline()).kill()
    for chat in chats:
        assert ask(router, chat)["completion_tokens"]
