"""What it costs to put a model's layers on workers, by their number and their distance."""

import json
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial

from bench.delay import Link
from bench.processes import FIRESIDE_PROGRAM, Process, call, free_port
from bench.race import Entrant, Run
from bench.results import Comparison, Result, Row
from bench.servers import Fireside, Load, Server
from bench.suites import serving
from fireside.runtime.core import keys

TEAMS = {"no worker": 0, "1 worker": 1, "2 workers": 2}
LOCAL, *SPREAD = TEAMS
COMPARISONS = tuple(Comparison((LOCAL,), name) for name in SPREAD)
WORKLOADS = {
    "One client": partial(serving.one_stream, tokens=24),
    "Eight clients": partial(serving.clients, tokens=12),
}
CASES = {
    Row(f"{who.split()[0].lower()}-{ms}ms", f"{who}, {ms} ms added", "tok/s", 3, COMPARISONS): (
        work,
        ms,
    )
    for who, work in WORKLOADS.items()
    for ms in [0, 1, 20]
}
ROWS = list(CASES)


async def measure(run: Run, rows: list[Row]) -> AsyncIterator[Result]:
    links: list[Link] = []
    async with AsyncExitStack() as stack:
        servers = {name: await _team(run.load, size, links, stack) for name, size in TEAMS.items()}
        for row in rows:
            workload, delay = CASES[row]
            for link in links:
                link.delay = delay / 1000
            entrants = {name: Entrant(server, workload) for name, server in servers.items()}
            yield await run.race(row, entrants)


async def _team(load: Load, size: int, links: list[Link], stack: AsyncExitStack) -> Server:
    """A server with all of its layers on `size` new workers, whose links join `links`."""
    load = replace(load, variables=load.variables | {keys.WORKER_VARIABLE: secrets.token_hex()})
    addresses = []
    for _ in range(size):
        links.append(Link(await _worker(load, stack)))
        listener = await links[-1].listen()
        stack.callback(listener.close)
        addresses.append(f"127.0.0.1:{listener.sockets[0].getsockname()[1]}")
    # Left to itself, fireside would use only as many workers as the model needs.
    names = ",".join(addresses)
    flags = ["--workers", names, "--device", names] if addresses else ["--device", "cpu"]
    server = await stack.enter_async_context(Fireside(load, "--no-disk-cache", *flags))
    (status,) = json.loads(await call([FIRESIDE_PROGRAM, "ps", "--json"], server.process.variables))
    if set(addresses) - {share["device"] for share in status["shares"] if share["layers"]}:
        raise server.process.failure("left a worker without layers")
    return server


async def _worker(load: Load, stack: AsyncExitStack) -> int:
    port = free_port()
    command = [FIRESIDE_PROGRAM, "worker", "--port", port, "--threads", load.threads]
    variables = load.variables | {"FIRESIDE_HOME": str(load.scratch)}
    worker = Process(command, variables, load.scratch / f"{port}.log")
    worker.start()
    stack.callback(worker.stop)
    await worker.listening(port)
    return port
