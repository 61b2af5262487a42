"""What a row measures, what it aims for, and how its figures are judged and kept."""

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


class Goal(Struct, frozen=True, omit_defaults=True):
    """A comparison of `who` with the best of `against`; without a ratio or margin, no target."""

    label: str
    against: tuple[str, ...] = ()
    # At least this many times better.
    ratio: float | None = None
    # At most this much more, in the row's unit; with nobody against, more than zero.
    margin: float | None = None
    who: str = FIRESIDE


class Row(Struct, frozen=True):
    key: str
    title: str
    unit: Literal[
        "tok/s",
        "s",
        "ms",
        "µs/token",
        "MB",
        "GB/s",
        "G products/s",
        "perplexity",
        "millinats",
        "%",
        "requests",
        "tokens",
        "replies",
    ]
    rounds: int
    goals: tuple[Goal, ...] = ()


class Result(Struct):
    row: Row
    # Each entrant's figure in each round; none for an entrant that was missing or left out.
    values: dict[str, list[float]]
    # The model, machine and settings, in words.
    setup: str
    seed: int

    def scores(self, goal: Goal) -> list[float]:
        """Round by round, how many times better we were, or for a margin how much more we took."""
        ours = self.values.get(goal.who, [])
        if not goal.against:
            return ours
        rivals = [self.values[name] for name in goal.against if self.values.get(name)]
        if not ours or not rivals:
            return []
        higher_is_better = self.row.unit.endswith("/s")
        # Chosen once by its median: the best of each round would be a rival made of lucky runs.
        best = (max if higher_is_better else min)(rivals, key=median)
        pairs = zip(ours, best, strict=True)
        if goal.margin is not None:
            return [our - their for our, their in pairs]
        return [our / their if higher_is_better else their / our for our, their in pairs]

    def verdict(self, goal: Goal) -> Literal["met", "missed", "open", ""]:
        """A target stays open while an entrant that could still beat us has not run."""
        if goal.ratio is None and goal.margin is None:
            return ""
        if not (scores := self.scores(goal)):
            return "open"
        if goal.ratio is not None and median(scores) < goal.ratio:
            return "missed"
        if goal.margin is not None and median(scores) > goal.margin:
            return "missed"
        return "met" if all(self.values.get(name) for name in goal.against) else "open"


class Record(Struct):
    """The latest result of each row, by its key."""

    version: Literal[1] = 1
    results: dict[str, Result] = {}

    @classmethod
    def load(cls, path: Path) -> "Record":
        return msgspec.json.decode(path.read_bytes(), type=cls) if path.exists() else cls()

    def of(self, rows: list[Row]) -> list[Result]:
        return [self.results[row.key] for row in rows if row.key in self.results]

    def save(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n")
