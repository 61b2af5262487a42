"""Show forecasts: the columns for a model's fit and speed, in tables that suit the terminal."""

import shutil
import sys
import textwrap

from fireside.cli.terminal.output import note, table
from fireside.runtime.placement.forecast import Fit
from fireside.runtime.placement.machine import this_machine
from fireside.runtime.placement.speed import round_speed

HEADINGS = ["FITS", "TOK/S"]
FIT_LABELS: dict[Fit, str] = {"gpu": "GPU", "partly": "partly", "cpu": "CPU", "no": "no"}
# A column that would be wrapped narrower than this is left out.
MIN_COLUMN_WIDTH = 12


def cells(fit: Fit | None, tokens_per_s: float | None, min_tokens_per_s: float | None) -> list[str]:
    return [FIT_LABELS[fit] if fit else "?", speed_text(tokens_per_s, min_tokens_per_s) or "-"]


def speed_text(tokens_per_s: float | None, min_tokens_per_s: float | None) -> str:
    if tokens_per_s:
        return f"{round_speed(tokens_per_s):,g}"
    return f">{round_speed(min_tokens_per_s):,g}" if min_tokens_per_s else ""


def note_speed_caveats() -> None:
    """Say why a speed may be too low."""
    machine = this_machine()
    if any(gpu.name not in machine.speeds for gpu in machine.gpus):
        note("> marks the CPU's speed: the GPU's is not known until `fireside setup` times it")
    if machine.was_busy:
        note("other programs are busy, so speeds on the CPU may be too low")


def print_wrapped(rows: list[list[str]]) -> None:
    """Print a table. On a narrow terminal its last columns are wrapped or left out, not TOK/S."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    while max(map(len, table(rows))) > width and rows[0][-1] not in HEADINGS:
        indent = table(rows)[0].rindex(rows[0][-1])
        if width - indent < MIN_COLUMN_WIDTH:
            rows = [row[:-1] for row in rows]
            continue
        rows = [
            [*([""] * len(first) if number else first), line]
            for *first, last in rows
            for number, line in enumerate(textwrap.wrap(last, width - indent) or [""])
        ]
    print(*table(rows), sep="\n", flush=True)
