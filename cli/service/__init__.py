"""Having the user's service manager run `fireside serve`: systemd on Linux, launchd on macOS."""
