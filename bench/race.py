"""Running one row: entrants take turns, on the same fresh prompts, while the others are idle."""

import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from bench import peers
from bench.models import locate
from bench.processes import IDLE
from bench.results import LLAMA, TUNED, Result, Row
from bench.servers import Load, Server
from bench.texts import Texts
from fireside.runtime.core.hardware import num_cores

Workload = Callable[[Server, Texts], Awaitable[float]]


@dataclass(frozen=True)
class Entrant:
    server: Server
    workload: Workload


@dataclass(frozen=True)
class Run:
    """What the command line chose."""

    load: Load
    # What the command line said of the load, which holds in suites that have their own too.
    model: str | None
    threads: int | None
    # The model that ours drafts for; a name, since only one suite needs it pulled.
    drafted: str
    peers: list[str]
    tuning: list[str]
    rounds: int | None
    seed: int
    machine: str
    build: str
    # A file of questions with their answers, for the thinking suite.
    questions: Path | None

    def program(self, peer: str) -> Path | None:
        """None for a peer that is left out or missing."""
        return peers.program(LLAMA if peer == TUNED else peer) if peer in self.peers else None

    def full_size(self, model: str) -> Load:
        """A load as people run it: a model of a real size, on every core."""
        name, threads = self.model or model, self.threads or num_cores()
        return replace(self.load, name=Path(name).name, model=locate(name), threads=threads)

    def result(self, row: Row, values: dict[str, list[float]], load: Load, *notes: str) -> Result:
        return Result(
            key=row.key,
            values=values,
            model=load.name,
            threads=load.threads,
            ctx=load.ctx,
            notes=[note for note in notes if note],
            machine=self.machine,
            build=self.build,
            seed=self.seed,
        )

    async def race(self, row: Row, entrants: Mapping[str, Entrant | None]) -> Result:
        values: dict[str, list[float]] = {name: [] for name in entrants}
        order = [(name, entrant) for name, entrant in entrants.items() if entrant]
        servers = {entrant.server for _, entrant in order}
        load = order[0][1].server.load
        for number in range(self.rounds or row.rounds):
            first = number % len(order)
            for name, entrant in order[first:] + order[:first]:
                texts = Texts(load.model, f"{self.seed} {row.key} {number}")
                value = await _measure(entrant, texts, servers - {entrant.server})
                values[name].append(float(f"{value:.4g}"))
                print(f"{row.key} {number + 1}: {name} {value:.4g} {row.unit}", file=sys.stderr)
        return self.result(row, values, load, *sorted(server.about for server in servers))


async def _measure(entrant: Entrant, texts: Texts, others: set[Server]) -> float:
    used = {other: other.process.cpu_seconds() for other in others}
    began = time.perf_counter()
    value = await entrant.workload(entrant.server, texts)
    await entrant.server.settle()
    for other, before in used.items():
        if other.process.cpu_seconds() - before > IDLE * (time.perf_counter() - began):
            raise other.process.failure("was busy during another's turn")
    return value
