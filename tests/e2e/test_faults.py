"""Crowds, deaths and full disks: nothing hangs, is mixed up or is left over."""

import asyncio
import json
import random

import aiohttp
import psutil
import pytest

from fireside.runtime.core import system
from fireside.runtime.engine.cache import disk
from tests.conftest import fireside
from tests.support.models import install
from tests.support.processes import limit_file_size
from tests.support.scripted import scripted_model
from tests.support.servers import serving, wait_for

# A reply repeats the letter of the cue in its prompt, so another client's cells would show.
LETTERS = "ABCD"
CUES = {f"(cue {letter})": [letter, letter] for letter in LETTERS}


@pytest.fixture
def model(home, tmp_path):
    path = scripted_model(tmp_path / "m.gguf", ["on", "on"], cues=CUES, context=100_000)
    return install(path, "test/letters")


def processes(server):
    parent = psutil.Process(server.pid)
    return [parent, *parent.children()]


def num_connections(process):
    """Open descriptors. Windows' handles would count each thread and lock too."""
    return len(process.net_connections()) if system.IS_WINDOWS else process.num_fds()


async def client(http, rng, manners):
    """One request, and what became of it."""
    letter, length = rng.choice(LETTERS), rng.randint(1, 60)
    prompt = f"{rng.choice('xyz') * rng.randrange(200)}{rng.random()}(cue {letter})"
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": length, "stream": True}
    manner = rng.choice(manners)
    text, finished = "", False
    try:
        async with (
            asyncio.timeout(rng.random() * 0.3 if manner == "impatient" else 120),
            http.post("/v1/chat/completions", json=body) as response,
        ):
            assert response.status == 200, await response.text()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    text += json.loads(line[6:])["choices"][0]["delta"].get("content") or ""
                finished = finished or line.startswith(b"data: [DONE]")
                if text and manner == "leaves":
                    break
                if manner == "slow":
                    await asyncio.sleep(0.005)
    except TimeoutError:
        assert manner == "impatient"
    assert text == letter * (length if finished else len(text))
    assert finished or manner in ("impatient", "leaves")
    return finished


def crowd(server, count, seed, manners=("polite", "polite", "slow", "leaves", "impatient")):
    async def run():
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(server.url, connector=connector) as http:
            chances = [random.Random(f"{seed} {number}") for number in range(count)]
            return await asyncio.gather(*(client(http, rng, manners) for rng in chances))

    finished = asyncio.run(run())
    wait_for(
        lambda: (
            not any(map(server.metric, ["fireside_requests_running", "fireside_requests_queued"]))
        )
    )
    return sum(finished)


def test_two_hundred_clients_on_a_small_pool_get_their_own_answers_and_leave_nothing(model):
    with serving(model, "--ctx", 1024) as server:
        crowd(server, 4, "warm up")
        before = processes(server)
        handles = sum(num_connections(process) for process in before)
        assert 100 < crowd(server, 200, 0) < 200
        wait_for(lambda: sum(num_connections(process) for process in before) <= handles)
        assert processes(server) == before
        # Cached prompts are all that may still hold cells.
        assert server.metric("fireside_kv_used_tokens") > 0
        assert fireside("cache", "clear").returncode == 0
        wait_for(lambda: server.metric("fireside_kv_used_tokens") == 0)
    assert not any(process.is_running() for process in before)


@pytest.mark.timeout(3000)
def test_memory_is_flat_over_many_requests(model, pytestconfig):
    rounds = 50 if pytestconfig.getoption("soak") else 3
    with serving(model, "--ctx", 1024, "--ram-cache", 0.002) as server:
        sizes = []
        for seed in range(2 + rounds):
            crowd(server, 200, seed)
            sizes.append(sum(process.memory_info().rss for process in processes(server)))
    print("MB after each 200 requests:", [round(size / 1e6) for size in sizes])
    assert sizes[-1] - sizes[1] < 15e6


def test_the_engine_ends_when_its_server_is_killed_mid_reply(model):
    with serving(model, "--ctx", 90_000) as server:
        _, engine = processes(server)
        with server.http.stream("POST", "/v1/completions", json={"prompt": "Go", "stream": True}):
            wait_for(lambda: server.metric("fireside_requests_running"))
            server.process.kill()
        wait_for(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE)
    assert fireside("chat", model, "-n", 2, "--no-stdin", "--ctx", 512, "Go").stdout == "onon\n"


def test_a_full_disk_under_the_cache_costs_only_the_cache(model):
    with serving(model, "--ctx", 4096, preexec_fn=limit_file_size(100_000)) as server:
        assert server.say("x" * 2000, max_tokens=2) == "onon"
        wait_for(lambda: "not cached on disk" in server.log)
        assert disk.usage() == (0, 0)
        assert server.say("x" * 2000, max_tokens=2) == "onon"


@pytest.mark.posix("Windows keeps a mapped file")
def test_a_file_removed_while_loaded_is_named_and_can_be_unloaded(home, tmp_path):
    path = scripted_model(tmp_path / "m.gguf", "Seven")
    assert fireside("chat", path, "Hi").stdout == "Seven\n"
    path.unlink()
    result = fireside("chat", path, "Hi")
    assert result.returncode == 1
    assert f"no model file at this path: {path}" in result.stderr
    assert fireside("stop", path).returncode == 0
