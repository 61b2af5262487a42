"""Runs `fireside serve` as a user's service: under systemd on Linux, and launchd on macOS."""
