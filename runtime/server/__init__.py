"""The HTTP server, with one module per protocol."""
