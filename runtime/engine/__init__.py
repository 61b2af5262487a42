"""The child process that runs one model for many requests."""
