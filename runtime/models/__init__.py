"""The server's loaded models, and the one path from a request to its events."""
