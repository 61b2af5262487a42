"""The `fireside` command: a thin client of the shared server."""
