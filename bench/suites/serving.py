"""What scheduling, caching and speculation gain over llama-server, tuned or not, and Ollama."""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from difflib import SequenceMatcher
from itertools import pairwise

from bench.race import Entrant, Run, Workload
from bench.results import FIRESIDE, LLAMA, OLLAMA, TUNED, Comparison, Result, Row
from bench.servers import Fireside, LlamaServer, Ollama, Reply, Server
from bench.texts import ASSISTANT, Texts
from fireside.runtime.core.errors import FiresideError

TUNING = "--parallel 16 --kv-unified --spec-default"
FIELDS = {
    "customer_name": {"type": "string", "maxLength": 24},
    "delivery_city": {"type": "string", "maxLength": 24},
    "product_name": {"type": "string", "maxLength": 24},
    "quantity": {"type": "integer", "minimum": 1, "maximum": 99},
    "shipping_method": {"enum": ["standard", "express", "pickup"]},
    "already_paid": {"type": "boolean"},
}
ORDER = {
    "type": "object",
    "properties": FIELDS,
    "required": list(FIELDS),
    "additionalProperties": False,
}


async def one_stream(server: Server, texts: Texts, tokens: int = 128) -> float:
    return (await server.ask(texts.task(), tokens)).speed


async def prefill(server: Server, texts: Texts, tokens: int = 512) -> float:
    reply = await _read(server, texts.document(tokens))
    return reply.prompt_tokens / reply.wait


async def clients(
    server: Server, texts: Texts, count: int = 8, tokens: int = 48, system: str = ASSISTANT
) -> float:
    """Reply tokens a second over requests sent at once, their prompts' time included."""
    asks = [server.ask(texts.task(), tokens, system) for _ in range(count)]
    began = time.perf_counter()
    replies = await asyncio.gather(*asks)
    return sum(reply.tokens for reply in replies) / (time.perf_counter() - began)


async def shared_prompt(server: Server, texts: Texts) -> float:
    return await clients(server, texts, tokens=32, system=texts.document(600))


async def rewrite(server: Server, texts: Texts) -> float:
    name, code = texts.function()
    prompt = f"```python\n{code}\n```\n\nRepeat the code above, with `{name}` renamed to `run`."
    reply = await server.ask(prompt, 160, temperature=0)
    if SequenceMatcher(None, code.split(), reply.text.split()).ratio() < 0.5:
        print("note: this reply is not much like the code that it rewrites", file=sys.stderr)
    return reply.speed


async def schema(server: Server, texts: Texts) -> float:
    """Seconds for an object. Tokens a second would reward a server for padding it."""
    form = {"type": "json_schema", "json_schema": {"name": "order", "schema": ORDER}}
    system = "Write the order as JSON."
    reply = await server.ask(texts.order(), 512, system, response_format=form)
    try:
        json.loads(reply.text)
    except ValueError:
        raise server.process.failure(f"wrote broken JSON: {reply.text!r}") from None
    return reply.seconds


async def restart(server: Server, texts: Texts) -> float:
    document = texts.document(3000)
    await _read(server, document)
    await server.restart()
    return (await _read(server, document)).wait


async def pause(server: Server, texts: Texts) -> float:
    document, stream = texts.document(2000), Reply()
    streaming = asyncio.create_task(server.ask(texts.task(), 128, reply=stream))
    while len(stream.arrivals) < 4 and not streaming.done():
        await asyncio.sleep(0.005)
    await asyncio.gather(streaming, _read(server, document))
    return max(later - earlier for earlier, later in pairwise(stream.arrivals))


async def overtake(server: Server, texts: Texts) -> float:
    reading = asyncio.create_task(_read(server, texts.document(2000)))
    await asyncio.sleep(0.2)
    short, _ = await asyncio.gather(server.ask(texts.task(), 1), reading)
    return short.wait


async def memory(server: Server, texts: Texts, count: int = 8, prompt: int = 1000) -> float:
    async def work() -> None:
        await clients(server, texts, count, tokens=16)
        await prefill(server, texts, prompt)
        await server.settle()

    # Earlier rows have filled its caches.
    await server.restart()
    working, peak = asyncio.create_task(work()), 0
    while not working.done():
        peak = max(peak, server.process.memory())
        await asyncio.sleep(0.1)
    await working
    return peak / 1e6


async def _read(server: Server, document: str) -> Reply:
    # As the system prompt, so that nothing before it is cached.
    return await server.ask("Summarise the notes.", 1, system=document)


BEST_PEER = (Comparison((LLAMA, TUNED, OLLAMA)),)
BEST_LLAMA = (Comparison((LLAMA, TUNED)),)
WORKLOADS: dict[Row, Workload] = {
    Row("shared", "8 clients, one new system prompt", "tok/s", 3, BEST_PEER): shared_prompt,
    Row("rewrite", "Rewriting code", "tok/s", 5, BEST_PEER): rewrite,
    Row("json", "JSON under a schema", "s", 8, BEST_PEER): schema,
    # Ollama serves one request at a time, so a long prompt waits instead of stalling the stream.
    Row("pause", "Longest stall during another prefill", "s", 2, BEST_LLAMA): pause,
    Row("overtake", "First token behind a long prompt", "s", 2, BEST_PEER): overtake,
    Row("restart", "First token, prompt seen before a restart", "s", 1, BEST_PEER): restart,
}
ROWS = list(WORKLOADS)


def measure(run: Run, rows: list[Row]) -> AsyncIterator[Result]:
    return race_servers(run, {row: WORKLOADS[row] for row in rows}, (LLAMA, TUNED, OLLAMA))


async def race_servers(
    run: Run, workloads: dict[Row, Workload], peers: tuple[str, ...]
) -> AsyncIterator[Result]:
    servers: dict[str, Server] = {FIRESIDE: Fireside(run.load)}
    for peer in peers:
        if program := run.program(peer):
            flags = run.tuning if peer == TUNED else []
            kind = Ollama if peer == OLLAMA else LlamaServer
            servers[peer] = kind(run.load, program, *flags)
    async with AsyncExitStack() as stack:
        for server in servers.values():
            await stack.enter_async_context(server)
        _check_templates(servers)
        for row, workload in workloads.items():
            if row.unit == "MB" and sys.platform != "linux":
                print("memory is measured on Linux only", file=sys.stderr)
                continue
            entrants: dict[str, Entrant | None] = dict.fromkeys([FIRESIDE, *peers])
            entrants |= {name: Entrant(server, workload) for name, server in servers.items()}
            yield await run.race(row, entrants)


def _check_templates(servers: dict[str, Server]) -> None:
    counts = {name: server.greeting.prompt_tokens for name, server in servers.items()}
    if len(set(counts.values())) > 1:
        raise FiresideError(
            f"the servers make different prompts of one conversation, in tokens: {counts}",
            "choose the ones that agree with --peer",
        )
