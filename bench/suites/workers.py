"""Speed with all layers on workers, by the number of workers and the network delay."""

import json
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial

from bench.delay_proxy import DelayProxy
from bench.models import HEADLINE
from bench.processes import FIRESIDE_PROGRAM, Process, free_port, run_command
from bench.results import Comparison, Result, Row
from bench.runner import Contender, Run
from bench.servers import Fireside, Server, ServerConfig
from bench.suites import serving
from fireside.runtime.core import keys

WORKER_COUNTS = {"no worker": 0, "1 worker": 1, "2 workers": 2}
LOCAL, *DISTRIBUTED = WORKER_COUNTS
COMPARISONS = tuple(Comparison((LOCAL,), name) for name in DISTRIBUTED)
WORKLOADS = {
    ("one", "One client"): partial(serving.one_stream, tokens=48),
    ("eight", "Eight clients"): serving.clients,
}
CASES = {
    Row(f"{key}-{ms}ms", f"{title}, {ms} ms added", "tok/s", 3, COMPARISONS): (workload, ms)
    for (key, title), workload in WORKLOADS.items()
    for ms in [0, 1, 20]
}
ROWS = list(CASES)


async def measure(run: Run, rows: list[Row]) -> AsyncIterator[Result]:
    # The server and its workers take turns, so each has every core.
    config = run.all_cores_config(HEADLINE)
    proxies: list[DelayProxy] = []
    async with AsyncExitStack() as stack:
        servers = {
            name: await _start_server(config, num_workers, proxies, stack)
            for name, num_workers in WORKER_COUNTS.items()
        }
        for row in rows:
            workload, delay_ms = CASES[row]
            for proxy in proxies:
                proxy.delay_s = delay_ms / 1000
            contenders = {name: Contender(server, workload) for name, server in servers.items()}
            yield await run.run_rounds(row, contenders)


async def _start_server(
    config: ServerConfig, num_workers: int, proxies: list[DelayProxy], stack: AsyncExitStack
) -> Server:
    """Start a server with all layers on new workers, and add their proxies to `proxies`."""
    config = replace(config, env=config.env | {keys.WORKER_VARIABLE: secrets.token_hex()})
    addresses = []
    for _ in range(num_workers):
        proxies.append(DelayProxy(await _start_worker(config, stack)))
        listener = await proxies[-1].listen()
        stack.callback(listener.close)
        addresses.append(f"127.0.0.1:{listener.sockets[0].getsockname()[1]}")
    # Left to itself, fireside would use only as many workers as the model needs.
    names = ",".join(addresses)
    flags = ["--workers", names, "--device", names] if addresses else ["--device", "cpu"]
    server = await stack.enter_async_context(Fireside(config, "--no-disk-cache", *flags))
    (status,) = json.loads(
        await run_command([FIRESIDE_PROGRAM, "ps", "--json"], server.process.env)
    )
    if set(addresses) - {share["device"] for share in status["shares"] if share["layers"]}:
        raise server.process.error("left a worker without layers")
    return server


async def _start_worker(config: ServerConfig, stack: AsyncExitStack) -> int:
    port = free_port()
    command = [FIRESIDE_PROGRAM, "worker", "--port", port, "--threads", config.threads]
    env = config.env | {"FIRESIDE_HOME": str(config.scratch)}
    worker = Process(command, env, config.scratch / f"{port}.log")
    worker.start()
    stack.callback(worker.stop)
    await worker.wait_listening(port)
    return port
