"""Where a chat template runs, within limits, since it is a stranger's program."""
