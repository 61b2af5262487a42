"""Parse and format durations, counts and sizes."""

import re

# Go's durations, such as 1h30m. A bare number is seconds.
UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
TERM = rf"({NUMBER})({'|'.join(UNITS)}|$)"
DURATION = rf"[-+]?(?:{NUMBER}|(?:{NUMBER}(?:{'|'.join(UNITS)}))+)"


def parse_duration_s(text: str) -> float | None:
    """Parse a duration such as 90, 5m or 1h30m. None if the text is not one."""
    if not re.fullmatch(DURATION, text):
        return None
    seconds = sum(float(count) * UNITS.get(unit, 1) for count, unit in re.findall(TERM, text))
    return -seconds if text.startswith("-") else seconds


def plural(count: int, noun: str) -> str:
    """A count with its noun, as in "1 row" and "1,200 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def size(num_bytes: float) -> str:
    """A number of bytes in decimal units, as the hub shows them."""
    if num_bytes >= 1e9:
        return f"{num_bytes / 1e9:,.1f} GB"
    return f"{num_bytes / 1e6:.0f} MB" if num_bytes >= 1e6 else f"{num_bytes / 1e3:.0f} kB"
