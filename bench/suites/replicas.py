"""Two replicas behind a cache-aware router: their throughput, their caches, and the loss of one."""

import asyncio
import os
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import aiohttp

from bench import peers
from bench.processes import PATIENCE, POLL, Process, free_port
from bench.race import Entrant, Run
from bench.results import Comparison, Result, Row
from bench.servers import Fireside, Reply, Server
from bench.texts import ASSISTANT, Texts
from fireside.runtime.core.errors import FiresideError

ONE, TWO = "1 replica", "2 replicas"
CONVERSATIONS, TURNS, DOCUMENT_TOKENS, REPLY_TOKENS = 16, 3, 128, 32
# A prompt's last tokens may merge with the reply that follows them in the next prompt.
SEAM_TOKENS = 2

Ask = Callable[..., Awaitable[Reply]]


class Router(Server):
    """smg in front of running replicas, started as in docs/serve.md."""

    def __init__(self, program: Path, replicas: list[Fireside]) -> None:
        super().__init__(replicas[0].load)
        self.replicas = replicas
        command = [program, "launch", "--host", "127.0.0.1", "--port", self.port]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        command += ["--disable-tokenizer-autoload", "--worker-startup-check-interval", 1]
        command += ["--worker-urls", *(replica.url for replica in replicas)]
        self.process = Process(command, {}, self.home / "log")

    async def ready(self) -> str:
        for _ in range(round(PATIENCE / POLL)):
            async with self.http.get(f"{self.url}/readiness") as response:
                if response.ok and (await response.json())["healthy_workers"] == len(self.replicas):
                    break
            await asyncio.sleep(POLL)
        else:
            raise self.process.failure("did not find every replica")
        async with self.http.get(f"{self.url}/get_loads") as response:
            self.about = (await response.json())["version"].replace("-", " ", 1)
        return await super().ready()

    async def settle(self) -> None:
        await asyncio.gather(super().settle(), *(replica.settle() for replica in self.replicas))


async def throughput(server: Server, texts: Texts) -> float:
    began = time.perf_counter()
    conversations = await _conversations(server.ask, texts)
    tokens = sum(reply.tokens for replies in conversations for reply in replies)
    return tokens / (time.perf_counter() - began)


async def misses(server: Server, texts: Texts) -> float:
    """The share of follow-ups that had to read any of their conversation's last prompt again."""
    pairs = [pair for each in await _conversations(server.ask, texts) for pair in pairwise(each)]
    missed = sum(now.cached_tokens < last.prompt_tokens - SEAM_TOKENS for last, now in pairs)
    return 100 * missed / len(pairs)


async def lost(router: Router, _: Server, texts: Texts) -> float:
    """Requests that fail though they were sent after a replica was killed in mid-reply."""
    victim = router.replicas[0]
    if not victim.process.family():
        await victim.start()
        await router.restart()
    answered, failed, is_killed = 0, 0, False

    async def ask(*arguments: Any, **options: Any) -> Reply:
        nonlocal answered, failed
        # A reply that the kill cuts short is asked for again, as a client would.
        while True:
            is_new = is_killed
            try:
                reply = await router.ask(*arguments, **options)
            except (FiresideError, aiohttp.ClientError):
                failed += is_new
                if not is_killed or failed > CONVERSATIONS * TURNS:
                    raise
            else:
                answered += 1
                return reply

    talking = asyncio.create_task(_conversations(ask, texts))
    while not talking.done() and not is_killed:
        await asyncio.sleep(POLL)
        if answered >= CONVERSATIONS // 2 and await _is_busy(victim):
            os.killpg(victim.process.child.pid, signal.SIGKILL)
            is_killed = True
    await talking
    if not is_killed:
        raise router.process.failure("gave no work to the replica that was to be killed")
    return failed


async def _is_busy(replica: Server) -> bool:
    async with replica.http.get(f"{replica.url}/v1/loads") as response:
        return bool((await response.json())["loads"][0]["num_running_reqs"])


async def _conversations(ask: Ask, texts: Texts) -> list[list[Reply]]:
    """Each client opens with a document of its own, and follows each reply up at once."""

    async def converse(prompts: list[str]) -> list[Reply]:
        messages, replies = [{"role": "system", "content": ASSISTANT}], []
        for prompt in prompts:
            messages.append({"role": "user", "content": prompt})
            replies.append(await ask(prompt, REPLY_TOKENS, messages=messages))
            messages.append({"role": "assistant", "content": replies[-1].text})
        return replies

    scripts = [[texts.task() for _ in range(TURNS)] for _ in range(CONVERSATIONS)]
    for script in scripts:
        script[0] = f"{texts.document(DOCUMENT_TOKENS)}\n\n{script[0]}"
    return await asyncio.gather(*map(converse, scripts))


THROUGHPUT = Row("replicated", "16 conversations", "tok/s", 3, (Comparison((ONE,), TWO),))
AFFINITY = Row("affinity", "Follow-ups not cached", "%", 2)
FAILOVER = Row("failover", "Lost after one replica is killed", "requests", 1)
ROWS = [THROUGHPUT, AFFINITY, FAILOVER]


async def measure(run: Run, rows: list[Row]) -> AsyncIterator[Result]:
    load = replace(run.load, threads=run.threads or 1)
    if not (program := peers.program(peers.ROUTER)):
        for row in rows:
            yield run.result(row, {TWO: []}, load)
        return
    async with AsyncExitStack() as stack:
        alone, *replicas = [
            await stack.enter_async_context(Fireside(load, "--no-disk-cache")) for _ in range(3)
        ]
        router = await stack.enter_async_context(Router(program, replicas))
        races = {
            THROUGHPUT: {ONE: Entrant(alone, throughput), TWO: Entrant(router, throughput)},
            AFFINITY: {TWO: Entrant(router, misses)},
            FAILOVER: {TWO: Entrant(router, partial(lost, router))},
        }
        for row in rows:
            yield await run.race(row, races[row])
