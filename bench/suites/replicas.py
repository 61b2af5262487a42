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
from bench.processes import POLL_INTERVAL_S, TIMEOUT_S, Process, free_port
from bench.prompts import DEFAULT_SYSTEM, Prompts
from bench.results import Comparison, Result, Row
from bench.runner import Contender, Run
from bench.servers import Fireside, Reply, Server
from fireside.runtime.core.errors import FiresideError

ONE, TWO = "1 replica", "2 replicas"
CONVERSATIONS, TURNS, DOCUMENT_TOKENS, REPLY_TOKENS = 16, 3, 128, 32
# A prompt's last tokens may merge with the reply that follows them in the next prompt.
BOUNDARY_TOKENS = 2

Chat = Callable[..., Awaitable[Reply]]


class Router(Server):
    """smg in front of running replicas, started as in docs/serve.md."""

    def __init__(self, program: Path, replicas: list[Fireside]) -> None:
        super().__init__(replicas[0].config)
        self.replicas = replicas
        command = [program, "launch", "--host", "127.0.0.1", "--port", self.port]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        command += ["--disable-tokenizer-autoload", "--worker-startup-check-interval", 1]
        command += ["--worker-urls", *(replica.url for replica in replicas)]
        self.process = Process(command, {}, self.home / "log")

    async def wait_ready(self) -> str:
        for _ in range(round(TIMEOUT_S / POLL_INTERVAL_S)):
            async with self.http.get(f"{self.url}/readiness") as response:
                if response.ok and (await response.json())["healthy_workers"] == len(self.replicas):
                    break
            await asyncio.sleep(POLL_INTERVAL_S)
        else:
            raise self.process.error("did not find every replica")
        async with self.http.get(f"{self.url}/get_loads") as response:
            self.note = (await response.json())["version"].replace("-", " ", 1)
        return await super().wait_ready()

    async def wait_idle(self) -> None:
        await asyncio.gather(
            super().wait_idle(), *(replica.wait_idle() for replica in self.replicas)
        )


async def throughput(server: Server, prompts: Prompts) -> float:
    start = time.perf_counter()
    conversations = await _conversations(server.chat, prompts)
    tokens = sum(reply.completion_tokens for replies in conversations for reply in replies)
    return tokens / (time.perf_counter() - start)


async def cache_misses(server: Server, prompts: Prompts) -> float:
    """Return the percentage of follow-ups that prefilled part of the previous prompt again."""
    pairs = [pair for each in await _conversations(server.chat, prompts) for pair in pairwise(each)]
    missed = [new for old, new in pairs if new.cached_tokens < old.prompt_tokens - BOUNDARY_TOKENS]
    return 100 * len(missed) / len(pairs)


async def lost_requests(router: Router, _: Server, prompts: Prompts) -> float:
    """Kill a replica in mid-reply, and count the failures among the requests sent after that."""
    victim = router.replicas[0]
    if not victim.process.process_tree():
        await victim.start()
        await router.restart()
    answered, failed, is_killed = 0, 0, False

    async def chat(*arguments: Any, **options: Any) -> Reply:
        nonlocal answered, failed
        # A reply that the kill cuts short is asked for again, as a client would.
        while True:
            sent_after_kill = is_killed
            try:
                reply = await router.chat(*arguments, **options)
            except (FiresideError, aiohttp.ClientError):
                if sent_after_kill:
                    failed += 1
                if not is_killed or failed > CONVERSATIONS * TURNS:
                    raise
            else:
                answered += 1
                return reply

    conversations = asyncio.create_task(_conversations(chat, prompts))
    while not conversations.done() and not is_killed:
        await asyncio.sleep(POLL_INTERVAL_S)
        if answered >= CONVERSATIONS // 2 and await _is_busy(victim):
            os.killpg(victim.process.child.pid, signal.SIGKILL)
            is_killed = True
    await conversations
    if not is_killed:
        raise router.process.error("gave no work to the replica that was to be killed")
    return failed


async def _is_busy(replica: Server) -> bool:
    async with replica.http.get(f"{replica.url}/v1/loads") as response:
        return bool((await response.json())["loads"][0]["num_running_reqs"])


async def _conversations(chat: Chat, prompts: Prompts) -> list[list[Reply]]:
    """Each client opens with a document of its own, and follows each reply up at once."""

    async def converse(script: list[str]) -> list[Reply]:
        messages, replies = [{"role": "system", "content": DEFAULT_SYSTEM}], []
        for prompt in script:
            messages.append({"role": "user", "content": prompt})
            replies.append(await chat(prompt, REPLY_TOKENS, messages=messages))
            messages.append({"role": "assistant", "content": replies[-1].text})
        return replies

    scripts = [[prompts.task() for _ in range(TURNS)] for _ in range(CONVERSATIONS)]
    for script in scripts:
        script[0] = f"{prompts.document(DOCUMENT_TOKENS)}\n\n{script[0]}"
    return await asyncio.gather(*map(converse, scripts))


THROUGHPUT = Row("replicated", "16 conversations", "tok/s", 3, (Comparison((ONE,), TWO),))
AFFINITY = Row("affinity", "Follow-ups not cached", "%", 2)
FAILOVER = Row("failover", "Lost after one replica is killed", "requests", 1)
ROWS = [THROUGHPUT, AFFINITY, FAILOVER]


async def measure(run: Run, rows: list[Row]) -> AsyncIterator[Result]:
    config = replace(run.config, threads=run.threads or 1)
    if not (program := peers.program(peers.ROUTER)):
        for row in rows:
            yield run.result(row, {TWO: []}, config)
        return
    async with AsyncExitStack() as stack:
        single, *replicas = [
            await stack.enter_async_context(Fireside(config, "--no-disk-cache")) for _ in range(3)
        ]
        router = await stack.enter_async_context(Router(program, replicas))
        contenders = {
            THROUGHPUT: {ONE: Contender(single, throughput), TWO: Contender(router, throughput)},
            AFFINITY: {TWO: Contender(router, cache_misses)},
            FAILOVER: {TWO: Contender(router, partial(lost_requests, router))},
        }
        for row in rows:
            yield await run.run_rounds(row, contenders[row])
