"""What scheduling, caching and speculation gain over llama-server, tuned or not, and Ollama."""

import asyncio
import json
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from difflib import SequenceMatcher
from itertools import pairwise

from bench.other_servers import OtherServer
from bench.prompts import DEFAULT_SYSTEM, Prompts, num_header_tokens
from bench.results import FIRESIDE, LLAMA, OLLAMA, TUNED, Comparison, Result, Row
from bench.runner import Contender, Run, Workload
from bench.servers import Fireside, LlamaServer, Ollama, Reply, Server
from bench.text_check import TextCheck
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


async def one_stream(server: Server, prompts: Prompts, tokens: int = 128) -> float:
    return (await server.chat(prompts.task(), tokens)).tokens_per_s


async def prefill(server: Server, prompts: Prompts, tokens: int = 512) -> float:
    reply = await _prefill_document(server, prompts.document(tokens))
    # Every prompt starts with the template's header, which is therefore cached.
    return (reply.prompt_tokens - num_header_tokens(server.config.model)) / reply.ttft_s


async def clients(
    server: Server, prompts: Prompts, count: int = 8, tokens: int = 48, system: str = DEFAULT_SYSTEM
) -> float:
    """Return the completion tokens per second of concurrent requests, prefill time included."""
    requests = [server.chat(prompts.task(), tokens, system) for _ in range(count)]
    start = time.perf_counter()
    replies = await asyncio.gather(*requests)
    return sum(reply.completion_tokens for reply in replies) / (time.perf_counter() - start)


async def shared_prompt(server: Server, prompts: Prompts) -> float:
    return await clients(server, prompts, tokens=32, system=prompts.document(600))


async def rewrite(server: Server, prompts: Prompts) -> float:
    name, code = prompts.function()
    prompt = f"```python\n{code}\n```\n\nRepeat the code above, with `{name}` renamed to `run`."
    reply = await server.chat(prompt, 160, temperature=0)
    if SequenceMatcher(None, code.split(), reply.text.split()).ratio() < 0.5:
        print("note: this reply is not much like the code that it rewrites", file=sys.stderr)
    return reply.tokens_per_s


async def schema(server: Server, prompts: Prompts) -> float:
    """Return the seconds for one JSON object. Tokens per second would reward padding."""
    response_format = {"type": "json_schema", "json_schema": {"name": "order", "schema": ORDER}}
    system = "Write the order as JSON."
    reply = await server.chat(prompts.order(), 512, system, response_format=response_format)
    try:
        json.loads(reply.text)
    except ValueError:
        raise server.process.error(f"wrote broken JSON: {reply.text!r}") from None
    return reply.total_s


async def restart(server: Server, prompts: Prompts) -> float:
    document = prompts.document(3000)
    await _prefill_document(server, document)
    await server.restart()
    return (await _prefill_document(server, document)).ttft_s


async def pause(server: Server, prompts: Prompts) -> float:
    document, stream = prompts.document(2000), Reply()
    streaming = asyncio.create_task(server.chat(prompts.task(), 128, reply=stream))
    while len(stream.arrivals) < 4 and not streaming.done():
        await asyncio.sleep(0.005)
    await asyncio.gather(streaming, _prefill_document(server, document))
    return max(later - earlier for earlier, later in pairwise(stream.arrivals))


async def overtake(server: Server, prompts: Prompts) -> float:
    long_request = asyncio.create_task(_prefill_document(server, prompts.document(2000)))
    await asyncio.sleep(0.2)
    short, _ = await asyncio.gather(server.chat(prompts.task(), 1), long_request)
    return short.ttft_s


async def memory(
    server: Server, prompts: Prompts, count: int = 8, prompt_tokens: int = 1000
) -> float:
    async def work() -> None:
        await clients(server, prompts, count, tokens=16)
        await prefill(server, prompts, prompt_tokens)
        await server.wait_idle()

    # Earlier rows have filled the server's caches.
    await server.restart()
    working, peak = asyncio.create_task(work()), 0
    while not working.done():
        peak = max(peak, server.process.resident_bytes())
        await asyncio.sleep(0.1)
    await working
    return peak / 1e6


async def _prefill_document(server: Server, document: str) -> Reply:
    # The document is the system prompt, so that only the template's header precedes it.
    return await server.chat("Summarise the notes.", 1, system=document)


BEST_PEER = (Comparison((LLAMA, TUNED, OLLAMA)),)
BEST_LLAMA = (Comparison((LLAMA, TUNED)),)
WORKLOADS: dict[Row, Workload] = {
    Row("shared", "8 clients, one new system prompt", "tok/s", 3, BEST_PEER, 8): shared_prompt,
    Row("rewrite", "Rewriting code", "tok/s", 5, BEST_PEER): rewrite,
    Row("json", "JSON under a schema", "s", 8, BEST_PEER): schema,
    # Ollama serves one request at a time, so a long prompt waits instead of stalling the stream.
    Row("pause", "Longest stall during another prefill", "s", 2, BEST_LLAMA, 2): pause,
    Row("overtake", "First token behind a long prompt", "s", 2, BEST_PEER, 2): overtake,
    Row("restart", "First token, prompt seen before a restart", "s", 1, BEST_PEER): restart,
}
ROWS = list(WORKLOADS)


def measure(run: Run, rows: list[Row]) -> AsyncIterator[Result]:
    return compare_servers(run, {row: WORKLOADS[row] for row in rows}, (LLAMA, TUNED, OLLAMA))


async def compare_servers(
    run: Run, workloads: dict[Row, Workload], peers: tuple[str, ...]
) -> AsyncIterator[Result]:
    servers: dict[str, Server] = {FIRESIDE: Fireside(run.config)}
    for peer in peers:
        if program := run.peer_program(peer):
            flags = run.tuning if peer == TUNED else []
            server_class = Ollama if peer == OLLAMA else LlamaServer
            servers[peer] = server_class(run.config, program, *flags)
    first_row = next(iter(workloads))
    others = {c.name: OtherServer(run.config, c, first_row.clients) for c in run.other_servers}
    servers |= others
    async with AsyncExitStack() as stack:
        for server in servers.values():
            await stack.enter_async_context(server)
        _check_templates(servers)
        text_check = TextCheck(run.config)
        faults = await text_check.faults(servers)
        for row, workload in workloads.items():
            if row.unit == "MB" and sys.platform != "linux":
                print("memory is measured on Linux only", file=sys.stderr)
                continue
            for name, other in others.items():
                if name not in faults and await other.set_parallel(row.clients):
                    faults |= await text_check.faults({name: other})
            contenders: dict[str, Contender | None] = dict.fromkeys([FIRESIDE, *peers, *others])
            contenders |= {n: Contender(s, workload) for n, s in servers.items() if n not in faults}
            result = await run.run_rounds(row, contenders)
            result.other_servers = list(others)
            result.notes += filter(None, [servers[name].note for name in faults])
            result.notes += faults.values()
            yield result


def _check_templates(servers: dict[str, Server]) -> None:
    counts = {name: server.warmup_reply.prompt_tokens for name, server in servers.items()}
    if len(set(counts.values())) > 1:
        raise FiresideError(
            f"the servers count different prompt tokens for one conversation: {counts}",
            "leave out those that differ, or make each --server use the model's own template",
        )
