"""The benchmark's rows, their results, and the file that stores the results."""

from pathlib import Path
from statistics import median
from typing import Literal

import msgspec
from msgspec import Struct

FIRESIDE = "fireside"
LLAMA = "llama-server"
TUNED = "llama-server-tuned"
OLLAMA = "ollama"
LLM = "llm"


class Comparison(Struct, frozen=True):
    """Compares `subject` with the best of `baselines`."""

    baselines: tuple[str, ...]
    subject: str = FIRESIDE
    # Report the subject minus the baseline, in the row's unit, instead of a ratio.
    as_difference: bool = False


class Row(Struct, frozen=True):
    """One workload. `key` is its name on the command line."""

    key: str
    title: str
    unit: str
    rounds: int
    comparisons: tuple[Comparison, ...] = ()
    # The most requests at once, which is a --server's {parallel}.
    clients: int = 1

    @property
    def higher_is_better(self) -> bool:
        return self.unit.endswith("/s")


class Result(Struct, omit_defaults=True):
    """One run of a row, with what it takes to repeat it."""

    key: str
    # Each contender's figure in each round. The list is empty for one that did not run.
    values: dict[str, list[float]]
    model: str
    threads: int
    ctx: int
    notes: list[str]
    machine: str
    # The bindings' version, the commit and the date.
    build: str
    seed: int
    # The contenders that --server added. They are baselines too.
    other_servers: list[str] = []


def compare(row: Row, result: Result, comparison: Comparison) -> tuple[str, list[float]] | None:
    """Return the best baseline and each round's ratio or difference; None if a side did not run.

    A ratio above 1 means that the subject was better.
    """
    values = result.values
    baselines = [n for n in [*comparison.baselines, *result.other_servers] if values.get(n)]
    if not baselines or not values.get(comparison.subject):
        return None
    # Chosen once, by median: the best of each round would be a baseline made of lucky runs.
    choose = max if row.higher_is_better else min
    best = choose(baselines, key=lambda name: median(values[name]))
    pairs = zip(values[comparison.subject], values[best], strict=True)
    if comparison.as_difference:
        return best, [ours - theirs for ours, theirs in pairs]
    if row.higher_is_better:
        return best, [ours / theirs for ours, theirs in pairs]
    return best, [theirs / ours for ours, theirs in pairs]


class Record(Struct):
    """The latest result of each row, by its key."""

    version: Literal[2] = 2
    results: dict[str, Result] = {}

    @classmethod
    def load(cls, path: Path) -> "Record":
        return msgspec.json.decode(path.read_bytes(), type=cls) if path.exists() else cls()

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n")
