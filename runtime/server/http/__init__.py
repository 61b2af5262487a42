"""The plumbing that every protocol shares: bodies, streams, guards and metrics."""
