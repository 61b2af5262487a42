"""Quantities as messages show them."""


def size(count: float) -> str:
    """A number of bytes in decimal units, as the hub shows them."""
    if count >= 1e9:
        return f"{count / 1e9:,.1f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"
